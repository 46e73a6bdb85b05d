"""From the conversations that `LLM.chat` is given to prompts. They are those of `/v1/chat/completions`."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...protocol.config.options import check_options, dotted
from ...protocol.config.server import ChatConfig
from ...protocol.config.vllm import respell_for_chat
from ...protocol.errors import RequestError
from ..api.bodies import naming
from ..api.chat.renderer import ChatRenderer
from ..api.notices import Notices
from ..api.openai.chat_input import ChatBody
from ..engine.prompt_reader import PromptInput
from ..engine.runtime import Runtime
from ..engine.validation import convert
from ..log import log

Conversation = Sequence[Mapping[str, Any]]
FOR_REPLIES = ("served_model_name", "reasoning_parser")  # options that only matter to a server


def split_chat_options(options: Mapping[str, Any]) -> tuple[ChatConfig, dict[str, Any]]:
    """The arguments of `LLM` that say how a chat becomes a prompt, and the others."""
    for_chat = {"allow_request_chat_template": True}
    others = {}
    for name, value in respell_for_chat(options):
        if name not in ChatConfig.__struct_fields__:
            others[name] = value
        elif value is not None and name in FOR_REPLIES:
            log.warning("option %s is ignored: only a server uses it", name)
        elif value is not None:
            for_chat[name] = value
    return check_options(ChatConfig, dict(dotted(for_chat))), others


def as_conversations(messages: Any) -> list[Conversation]:
    """One conversation is a list of messages, and several are a list of such lists."""
    if isinstance(messages, str | Mapping) or not hasattr(messages, "__iter__"):
        raise RequestError('messages must be a list, such as [{"role": "user", "content": "Hi"}]', "messages")
    messages = list(messages)
    return messages if all(isinstance(each, list | tuple) for each in messages) else [messages]


class ChatPrompts:
    def __init__(self, runtime: Runtime, options: ChatConfig) -> None:
        self._renderer = ChatRenderer(runtime, options, Notices())

    def prompt(self, messages: Conversation, fields: Mapping[str, Any]) -> PromptInput:
        """`fields` are named as in a request's body. Those that are None count as left out."""
        given = {name: value for name, value in fields.items() if value is not None}
        body = convert(given | {"messages": messages}, ChatBody)
        turn = body.turn()
        turn.calls()  # which checks the tools
        with naming({"prompt": "messages"}):
            return self._renderer.prompt(turn, body).as_input()
