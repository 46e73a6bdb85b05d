"""OpenAI's custom tools take free text. Models know only functions, so each becomes a function of one string."""

import contextlib
import json

import msgspec

from ..bodies import Json

UNENFORCED_GRAMMAR = "a custom tool's Lark grammar to be enforced"


def has_unenforced_grammar(form: Json) -> bool:
    return form.get("type") == "grammar" and form.get("syntax") != "regex"


def input_schema(form: Json) -> Json:
    """`form` is the tool's format, as the Responses API spells it."""
    text = {"type": "string"}
    if has_unenforced_grammar(form):
        text["description"] = f"Text in this grammar:\n{form.get('definition')}"
    elif form.get("syntax") == "regex":
        text["pattern"] = f"^(?:{form.get('definition')})$"
    return {"type": "object", "properties": {"input": text}, "required": ["input"]}


def as_arguments(text: str) -> str:
    return msgspec.json.encode({"input": text}).decode()


def as_input(arguments: str) -> str:
    with contextlib.suppress(ValueError, KeyError):
        return str(json.loads(arguments)["input"])
    return ""  # the call was cut short
