"""The routes that run the model, for HTTP and for batch files."""

from collections.abc import Callable

from .anthropic.messages import read_messages
from .base_reply import BaseReply
from .openai.chat import read_chat
from .openai.completions import read_completion
from .openai.responses import read_response
from .pooling import read_classify, read_embeddings, read_rerank, read_score
from .service import ApiService

READERS: dict[str, Callable[[ApiService, bytes], BaseReply]] = {
    "/v1/completions": read_completion,
    "/v1/chat/completions": read_chat,
    "/v1/responses": read_response,
    "/v1/messages": read_messages,
    "/v1/embeddings": read_embeddings,
    "/rerank": read_rerank,
    "/v1/rerank": read_rerank,
    "/v2/rerank": read_rerank,
    "/score": read_score,
    "/v1/score": read_score,
    "/classify": read_classify,
}
