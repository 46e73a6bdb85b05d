"""The routes that generate, for HTTP and for batch files."""

from collections.abc import Callable

from .anthropic.messages import read_messages
from .openai.chat import read_chat
from .openai.completions import read_completion
from .openai.responses import read_response
from .reply import Reply
from .service import ApiService

READERS: dict[str, Callable[[ApiService, bytes], Reply]] = {
    "/v1/completions": read_completion,
    "/v1/chat/completions": read_chat,
    "/v1/responses": read_response,
    "/v1/messages": read_messages,
}
