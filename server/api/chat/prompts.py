"""From a turn to a prompt. What the chat template cannot express is said in plain text instead."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import groupby

from ....protocol.config.server import ChatConfig
from ....protocol.errors import RequestError
from ....protocol.formats import choose_format
from ...engine.control_tokens import ControlTokens
from ...engine.tokenizer import Tokenizer
from ..bodies import Json
from .template import ChatTemplate
from .turns import ChatMessage, Function, Turn


class PromptBuilder:
    def __init__(self, tokenizer: Tokenizer, options: ChatConfig, template: str | None = None) -> None:
        self._tokenizer = tokenizer
        self.template = ChatTemplate(tokenizer, template)
        self.format = choose_format(self.template.detected_format, options.tool_parser, options.reasoning_parser)
        self.traits = self.template.traits(self.format)

    @cached_property
    def control_tokens(self) -> ControlTokens:
        return self._tokenizer.control_tokens(self.template.source)

    def render(self, turn: Turn, variables: Json) -> str:
        documents = turn.template_options.get("documents")
        if documents and not self.template.shows_documents(documents, variables):
            raise RequestError("the chat template has no place for documents; put them in a message", "documents")

        messages = turn.messages
        if any(message.role == "system" for message in messages[1:]) and not self.traits.keeps_system_in_place:
            messages = _with_one_system_message(messages)

        tools = [] if turn.choice == "none" else turn.tools
        calls_as_text = bool(turn.tools) and self.traits.has_other_call_format
        if tools and (calls_as_text or not self.traits.lists_tools):
            messages = self._with_tools_described(messages, tools)
            tools = []

        options: Json = {"add_generation_prompt": not turn.continues, "continue_final_message": turn.continues}
        options |= turn.template_options | {"variables": variables}
        for chat, listed in self._ways_to_show_tools(messages, tools):
            for variant in self._variants(chat, calls_as_text):
                shown = self._with_system_shown(variant)
                try:
                    return self.template.render(shown, listed, self.traits.call_style, **options)
                except RequestError as error:
                    refusal = error
        raise refusal

    def _ways_to_show_tools(
        self, messages: list[ChatMessage], tools: list[Function]
    ) -> Iterator[tuple[list[ChatMessage], list[Function]]]:
        """Some templates fail on some schemas, as gpt-oss's does on an enum of numbers with a default."""
        yield messages, tools
        if tools:
            yield self._with_tools_described(messages, tools), []

    def _variants(self, messages: list[ChatMessage], calls_as_text: bool) -> Iterator[list[ChatMessage]]:
        """Yields the forms of a chat to try, the most faithful first.

        Llama's template refuses parallel calls, Gemma 3's roles that do not alternate, and Qwen3.5's a late system
        message.
        """
        traits = self.traits
        if any(message.calls or message.role == "tool" for message in messages):
            rounds = sum(bool(message.calls) for message in messages)
            if traits.call_style and not calls_as_text and (rounds < 2 or traits.opens_every_round):
                for chat in _as_given_and_simplified(messages):
                    yield chat if traits.keeps_text_beside_calls else _with_calls_apart(chat)
            messages = self._with_calls_as_text(messages)
        yield from _as_given_and_simplified(messages)

    def _with_system_shown(self, messages: list[ChatMessage]) -> list[ChatMessage]:
        """Moves a system message that would be lost into a user's turn.

        That is the last such turn if the template put it there earlier in the chat, and the first otherwise.
        """
        if len(messages) < 2 or messages[0].role != "system" or messages[-1].role not in self.traits.loses_system_after:
            return messages
        system, *rest = messages
        users = [index for index, message in enumerate(rest) if message.role == "user"]
        if not users:
            return [replace(system, role="user"), *rest]
        index = users[0] if "user" in self.traits.loses_system_after else users[-1]
        rest[index] = replace(rest[index], text=f"{system.text}\n\n{rest[index].text}")
        return rest

    def _with_tools_described(self, messages: list[ChatMessage], tools: list[Function]) -> list[ChatMessage]:
        listed = "\n".join(json.dumps(tool.for_template()["function"], ensure_ascii=False) for tool in tools)
        example = self.format.write_calls([("tool_name", '{"parameter": "value"}')])
        text = f"You can call these tools:\n{listed}\n\nTo call one, write:\n{example}"
        if messages[0].role == "system":
            return [_joined([messages[0], ChatMessage("system", text)]), *messages[1:]]
        return [ChatMessage("system", text), *messages]

    def _with_calls_as_text(self, messages: list[ChatMessage]) -> list[ChatMessage]:
        def written(message: ChatMessage) -> ChatMessage:
            if message.role == "tool":
                return ChatMessage("user", f"<tool_response>\n{message.text}\n</tool_response>", images=message.images)
            calls = [(call.name, call.arguments) for call in message.calls]
            text = message.text + self.format.write_calls(calls) if calls else message.text
            return replace(message, text=text, calls=[])

        return _join_runs("user", list(map(written, messages)))


def _with_one_system_message(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Later ones become the user's. Moved to the front, they would change the prefix with every turn."""
    first, *rest = _join_runs("system", messages)
    rest = [replace(message, role="user") if message.role == "system" else message for message in rest]
    return _join_runs("user", [first, *rest])


def _with_calls_apart(messages: list[ChatMessage]) -> list[ChatMessage]:
    def apart(message: ChatMessage) -> list[ChatMessage]:
        if not (message.calls and message.text.strip()):
            return [message]
        return [replace(message, calls=[]), ChatMessage("assistant", calls=message.calls)]

    return [piece for message in messages for piece in apart(message)]


def _as_given_and_simplified(messages: list[ChatMessage]) -> Iterator[list[ChatMessage]]:
    yield messages
    joined = _join_runs("assistant", _join_runs("user", messages))
    first = next((index for index, message in enumerate(joined) if message.role != "system"), None)
    if first is not None and joined[first].role == "assistant":
        joined.insert(first, ChatMessage("user"))
    if joined != messages:
        yield joined
    if any(message.role == "system" for message in messages[1:]):
        yield _with_one_system_message(messages)


def _join_runs(role: str, messages: list[ChatMessage]) -> list[ChatMessage]:
    """Joins each run of messages that have this role into one message."""
    joined: list[ChatMessage] = []
    for role_of_run, group in groupby(messages, lambda message: message.role):
        run = list(group)
        joined += [_joined(run)] if role_of_run == role else run
    return joined


def _joined(run: list[ChatMessage]) -> ChatMessage:
    text = "\n\n".join(message.text for message in run if message.text)
    thought = "\n\n".join(message.thought for message in run if message.thought)
    calls = [call for message in run for call in message.calls]
    images = [image for message in run for image in message.images]
    return replace(run[0], text=text, thought=thought, calls=calls, images=images)
