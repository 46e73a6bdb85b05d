"""Guided decoding in a request's body: OpenAI's and TensorRT-LLM's `response_format`, and vLLM's fields."""

from typing import Any

from msgspec import Struct, field

from ....protocol.errors import RequestError
from ...engine.guided import GuidedDecodingParams
from ...engine.validation import take_fields

GUIDED_FIELDS = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")
WRAPPER_FIELDS = {"name", "description", "schema", "strict"}


class ResponseFormat(Struct, tag_field="type", forbid_unknown_fields=True):
    def constraint(self) -> dict[str, Any]:
        return {}


class PlainTextFormat(ResponseFormat, tag="text"):
    pass


class JsonObjectFormat(ResponseFormat, tag="json_object"):
    schema: Any = None  # llama.cpp's clients put one here

    def constraint(self) -> dict[str, Any]:
        return {"json_object": True} if self.schema is None else {"json": self.schema}


class BareSchemaFormat(ResponseFormat, tag="json"):
    schema: dict[str, Any] | str

    def constraint(self) -> dict[str, Any]:
        return {"json": self.schema}


class JsonSchemaFormat(ResponseFormat, tag="json_schema"):
    json_schema: dict[str, Any]

    def constraint(self) -> dict[str, Any]:
        given = self.json_schema
        wrapped = "schema" in given or (given.keys() & {"name", "strict"} and not given.keys() & {"type", "properties"})
        if wrapped:  # as OpenAI has it
            if stray := sorted(given.keys() - WRAPPER_FIELDS):
                raise RequestError(
                    f"json_schema has the unknown field {stray[0]}; the schema goes in `schema`", "response_format"
                )
            return {"json_object": True} if given.get("schema") is None else {"json": given["schema"]}
        return {"json": given}


class RegexFormat(ResponseFormat, tag="regex"):
    regex: str

    def constraint(self) -> dict[str, Any]:
        return {"regex": self.regex}


class EbnfFormat(ResponseFormat, tag="ebnf"):
    ebnf: str

    def constraint(self) -> dict[str, Any]:
        return {"grammar": self.ebnf}


class StructuralTagFormat(ResponseFormat, tag="structural_tag"):
    format: dict[str, Any] | None = None
    structures: list[dict[str, Any]] | None = None
    triggers: list[str] | None = None

    def constraint(self) -> dict[str, Any]:
        parts = {"format": self.format, "structures": self.structures, "triggers": self.triggers}
        return {"structural_tag": {name: part for name, part in parts.items() if part is not None}}


class GuidedFields(Struct, kw_only=True):
    """The fields of a body that constrain the output."""

    response_format: (
        PlainTextFormat
        | JsonObjectFormat
        | BareSchemaFormat
        | JsonSchemaFormat
        | RegexFormat
        | EbnfFormat
        | StructuralTagFormat
    ) = field(default_factory=PlainTextFormat)
    structured_outputs: GuidedDecodingParams | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None

    @classmethod
    def take_from(cls, fields: dict[str, Any]) -> tuple[str | None, GuidedDecodingParams | None]:
        """The field that holds a constraint, and what it says."""
        return take_fields(fields, cls)._constraint()

    def _constraint(self) -> tuple[str | None, GuidedDecodingParams | None]:
        given = {
            name: GuidedDecodingParams(**{name.removeprefix("guided_"): getattr(self, name)})
            for name in GUIDED_FIELDS
            if getattr(self, name) is not None
        }
        if self.structured_outputs:
            given["structured_outputs"] = self.structured_outputs
        if fields := self.response_format.constraint():
            given["response_format"] = GuidedDecodingParams(**fields)
        if len(given) > 1:
            raise RequestError(f"{' and '.join(given)} each constrain the output; give one", next(iter(given)))
        return next(iter(given.items()), (None, None))
