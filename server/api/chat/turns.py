"""What every conversational API asks for, whatever it calls it: the assistant's next turn."""

import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from ....protocol.constraints import Calls, ToolSchema
from ....protocol.errors import RequestError
from ...engine.control_tokens import ControlTokens, Escaper
from ...engine.guided import dump_schema
from ...engine.text_size import check_text_size
from ..bodies import MAX_TOOLS, Json
from ..images.sources import ImageSource

TOOL_NAME = re.compile(r"[\w.:/-]{1,256}")
NO_ARGUMENTS = {"type": "object", "properties": {}}
MAX_TOOLS_BYTES = 4 * 2**20
# For what the model cannot read in a tool's result. Once it is in an agent's history, a refusal would end the session.
UNSEEN = "[an attachment that is not text, and cannot be shown]"
# Holds an image's place in a message's text, however that is joined with others. No client can guess it.
IMAGE = f"[image {secrets.token_hex(16)}]"

Role = Literal["system", "user", "assistant", "tool"]
Part = str | ImageSource


class Call(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON


@dataclass
class ChatMessage:
    role: Role
    text: str = ""
    thought: str = ""
    calls: list[Call] = field(default_factory=list)
    call_id: str | None = None  # that a tool's message answers
    name: str | None = None
    images: list[ImageSource] = field(default_factory=list)  # one for each IMAGE in the text

    @classmethod
    def of_parts(cls, role: Role, parts: Iterable[Part], **fields: Any) -> "ChatMessage":
        """Texts that follow each other get a line each. What stands around an image is left to the template."""
        runs: list[list[str]] = [[]]
        images = []
        for part in parts:
            if isinstance(part, str):
                runs[-1].append(part)
            else:
                images.append(part)
                runs.append([])
        if images and role not in ("user", "tool"):
            raise RequestError(f"the {role}'s message has an image; only a user or a tool can give one", "prompt")
        return cls(role, IMAGE.join(map("\n".join, runs)), images=images, **fields)

    def escaped(self, control: ControlTokens) -> "ChatMessage":
        """The system and the assistant may write control tokens."""
        if self.role not in ("user", "tool"):
            return self
        return self.escaped_by(control.from_users if self.role == "user" else control.from_tools)

    def escaped_by(self, escaper: Escaper) -> "ChatMessage":
        calls = [Call(*map(escaper.text, call)) for call in self.calls]
        fields = {name: escaper.json(getattr(self, name)) for name in ("text", "thought", "call_id", "name")}
        return replace(self, calls=calls, **fields)


@dataclass
class Function:
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def for_template(self) -> Json:
        fields = {"name": self.name, "description": self.description or ""}
        return {"type": "function", "function": fields | {"parameters": self.parameters or NO_ARGUMENTS}}

    def escaped_by(self, escaper: Escaper) -> "Function":
        return replace(self, description=escaper.json(self.description), parameters=escaper.json(self.parameters))

    def for_grammar(self) -> ToolSchema:
        schema: Json = {"type": "object", **(self.parameters or NO_ARGUMENTS)}
        if schema["type"] != "object":
            if self.strict:
                raise RequestError(f"the parameters of the strict tool {self.name} must be an object", "tools")
            schema = {"type": "object"}
        if schema.get("properties") == {}:  # how a tool says that it takes nothing
            schema.setdefault("additionalProperties", False)
        return ToolSchema(self.name, dump_schema(schema), bool(self.strict))


@dataclass
class Turn:
    messages: list[ChatMessage]
    tools: list[Function] = field(default_factory=list)
    choice: Literal["none", "auto", "required"] = "auto"
    only: list[str] | None = None  # the tools that may be called
    parallel: bool = True
    thinking: bool | None = None
    thinking_budget: int | None = None
    effort: str | None = None  # of reasoning
    continues: bool = False  # the last message, instead of answering it
    template_options: dict[str, Any] = field(default_factory=dict)

    @property
    def images(self) -> list[ImageSource]:
        return [image for message in self.messages for image in message.images]

    def escaped(self, control: ControlTokens) -> "Turn":
        """Returns the turn, with the control tokens that users, tools and documents spell kept as text."""
        escaped = replace(
            self,
            messages=[message.escaped(control) for message in self.messages],
            tools=[tool.escaped_by(control.from_users) for tool in self.tools],
            template_options=control.from_tools.json(self.template_options),
        )
        check_text_size(sum(len(message.text) for message in escaped.messages))
        return escaped

    def calls(self) -> Calls | None:
        """Checks the tools. Returns what the grammar and the parser need, if there can be calls."""
        names = {tool.name for tool in self.tools}
        if len(self.tools) > MAX_TOOLS:
            raise RequestError(f"there are {len(self.tools)} tools; the limit is {MAX_TOOLS}", "tools")
        if len(names) < len(self.tools):
            raise RequestError("two tools have the same name", "tools")
        if invalid := [name for name in names if not TOOL_NAME.fullmatch(name)]:
            raise RequestError(
                f"the tool name {invalid[0][:80]!r} is not 1 to 256 letters, digits and _ . : / -", "tools"
            )
        if missing := [name for name in self.only or () if name not in names]:
            raise RequestError(f"tool_choice names {missing[0][:80]!r}, which is not among the tools", "tool_choice")
        usable = [tool for tool in self.tools if self.only is None or tool.name in self.only]
        if self.choice == "required" and not usable:
            raise RequestError("tool_choice requires a call, but there are no tools", "tool_choice")
        if self.choice == "none" or not usable:
            return None
        try:
            tools = tuple(tool.for_grammar() for tool in usable)
        except RecursionError:
            raise RequestError("a tool's parameters are nested too deeply", "tools") from None
        if (size := sum(len(tool.schema) for tool in tools)) > MAX_TOOLS_BYTES:
            raise RequestError(f"the tools' schemas have {size} bytes; the limit is {MAX_TOOLS_BYTES}", "tools")
        return Calls(tools, self.choice == "required", self.parallel)
