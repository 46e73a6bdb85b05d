"""From the conversations that `LLM.chat` is given to prompts. They are those of `/v1/chat/completions`."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...protocol.config.server import ChatConfig
from ...protocol.errors import RequestError
from ..api.openai.chat_input import ChatBody
from ..api.service import ApiService
from ..engine.requests import PromptInput, convert
from ..engine.runtime import Runtime

Conversation = Sequence[Mapping[str, Any]]


def as_conversations(messages: Any) -> list[Conversation]:
    """One conversation is a list of messages, and several are a list of such lists."""
    if isinstance(messages, str | Mapping) or not hasattr(messages, "__iter__"):
        raise RequestError('messages must be a list, such as [{"role": "user", "content": "Hi"}]', "messages")
    messages = list(messages)
    return messages if all(isinstance(each, list | tuple) for each in messages) else [messages]


class ChatPrompts:
    def __init__(self, runtime: Runtime) -> None:
        self._service = ApiService(runtime, ChatConfig(allow_request_chat_template=True))

    def prompt(self, messages: Conversation, fields: Mapping[str, Any]) -> PromptInput:
        """`fields` are named as in a request's body. Those that are None count as left out."""
        given = {name: value for name, value in fields.items() if value is not None}
        body = convert(given | {"messages": messages}, ChatBody)
        turn = body.turn()
        turn.calls()  # which checks the tools
        return self._service.render(turn, body)
