"""The options of the HTTP server and of its APIs."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from .engine import Seconds
from .options import doc


class ChatConfig(Struct, frozen=True, kw_only=True):
    """How the APIs read requests and replies."""

    served_model_name: Annotated[str | None, doc("The name in replies. Unset: the hub name, or the folder's.")] = None
    tool_parser: Annotated[
        Literal["auto", "hermes", "qwen3", "llama3", "mistral", "mistral_v11", "deepseek_v3", "deepseek_v31"],
        doc("How the model writes tool calls. `auto` goes by its chat template."),
    ] = "auto"
    reasoning_parser: Annotated[
        Literal["auto", "deepseek-r1", "qwen3"] | None, doc("Split what the model thinks from what it answers.")
    ] = None
    allow_request_chat_template: Annotated[bool, doc("Let a request bring its own `chat_template`.")] = False
    allow_control_tokens: Annotated[
        bool, doc("Read `<|im_end|>` and the like in users' and tools' messages as control tokens, not as text.")
    ] = False


class ServerConfig(ChatConfig, frozen=True, kw_only=True):
    host: Annotated[str, doc("The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535), doc("The port to listen on; 0 takes any free one.")] = 8000
    server_role: Annotated[
        Literal["CONTEXT", "GENERATION"] | None, doc("Its part in disaggregated serving. It turns transfers on.")
    ] = None
    api_key: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        doc("What clients must send. Unset: `ACTORS_ENGINE_API_KEY`, or none."),
    ] = None
    ssl_certfile: Annotated[str | None, doc("A PEM certificate chain, to serve HTTPS.")] = None
    ssl_keyfile: Annotated[str | None, doc("Its private key, unless that is in the same file.")] = None
    allowed_origins: Annotated[list[str] | None, doc("Web origins whose pages may call the server, or `*`.")] = None
    keep_alive_interval: Annotated[Seconds, doc("Seconds of silence after which a stream gets a keep-alive.")] = 10.0
    shutdown_timeout: Annotated[
        float, Meta(ge=0, le=10**6), doc("Seconds that running requests get to finish after SIGTERM.")
    ] = 25.0
    log_level: Annotated[
        Literal["trace", "debug", "verbose", "info", "warning", "error", "internal_error"],
        doc("`info` has a line for each request, and `debug` for each probe too."),
    ] = "info"
