"""The options of the HTTP server and of its APIs."""

from typing import TYPE_CHECKING, Annotated, Literal

from msgspec import Meta, Struct

from ..formats import FORMAT_NAMES, REASONING_NAMES
from .engine import Seconds
from .options import doc

if TYPE_CHECKING:
    ToolParser = str
    ReasoningParser = str
else:  # a type checker cannot follow a computed Literal, but msgspec and the command line can
    ToolParser = Literal[("auto", *sorted(FORMAT_NAMES))]
    ReasoningParser = Literal[("auto", *sorted(REASONING_NAMES))]


class ChatConfig(Struct, frozen=True, kw_only=True):
    """How the APIs read requests and replies."""

    served_model_name: Annotated[
        str | None,
        doc("The model name that replies carry. If unset, it is the hub name, or the name of the folder or file."),
    ] = None
    tool_parser: Annotated[
        ToolParser,
        doc("The format in which the model writes tool calls. `auto` detects it from the chat template."),
    ] = "auto"
    reasoning_parser: Annotated[
        ReasoningParser | None,
        doc(
            "Separates the model's reasoning from its answer in replies. `auto` does so if the chat template or "
            "the tokenizer has the chat format's marker for the end of a thought, such as `</think>`."
        ),
    ] = None
    default_thinking: Annotated[
        bool | None,
        doc("Whether the model thinks, if a request does not say. If unset, that is left to the chat template."),
    ] = None
    default_reasoning_effort: Annotated[
        Annotated[str, Meta(min_length=1, pattern=r"^\w{1,32}$")] | None,
        doc("The level of reasoning effort, such as `low`, of a request that names none."),
    ] = None
    allow_request_chat_template: Annotated[bool, doc("Allows a request to supply its own `chat_template`.")] = False
    allow_control_tokens: Annotated[
        bool,
        doc(
            "Treats text such as `<|im_end|>` in user messages and tool results as control tokens, and not as "
            "plain text."
        ),
    ] = False
    allowed_media_domains: Annotated[
        list[str] | None,
        doc(
            "The hosts from which a message's image may be downloaded, such as `example.com`, `*.example.com` or "
            "`localhost:8080`. If unset, nothing is downloaded."
        ),
    ] = None
    allowed_local_media_path: Annotated[
        str | None,
        doc("The folder from which a message's image may be read by a `file://` URL. If unset, no file is read."),
    ] = None


class ServerConfig(ChatConfig, frozen=True, kw_only=True):
    host: Annotated[str, doc("The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535), doc("The port to listen on. 0 picks any free port.")] = 8000
    server_role: Annotated[
        Literal["CONTEXT", "GENERATION"] | None,
        doc(
            "The server's role in disaggregated serving: `CONTEXT` for prefill, or `GENERATION` for decode. "
            "Setting it enables KV transfer."
        ),
    ] = None
    api_key: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        doc(
            "The API key that clients must send. If unset, it is read from `ACTORS_ENGINE_API_KEY`; without that, "
            "no key is needed."
        ),
    ] = None
    allow_runtime_lora_updating: Annotated[
        bool,
        doc(
            "Lets clients load and unload LoRA adapters, and name a `lora_path` in a request. Beyond loopback, it "
            "needs an API key."
        ),
    ] = False
    ssl_certfile: Annotated[str | None, doc("A file with a PEM certificate chain. Setting it enables HTTPS.")] = None
    ssl_keyfile: Annotated[
        str | None, doc("A file with the certificate's private key, if that is not in `ssl_certfile`.")
    ] = None
    allowed_origins: Annotated[
        list[str] | None, doc("The web origins whose pages may call the server (CORS). `*` allows every origin.")
    ] = None
    response_store_size: Annotated[
        int,
        Meta(ge=0),
        doc("The bytes of memory for responses that clients can fetch or go on from. With 0, none is kept."),
    ] = 128 * 2**20
    keep_alive_interval: Annotated[
        Seconds, doc("The number of seconds of silence after which a stream is sent a keep-alive.")
    ] = 10.0
    shutdown_timeout: Annotated[
        float, Meta(ge=0, le=10**6), doc("The number of seconds that accepted requests have to finish after SIGTERM.")
    ] = 25.0
    log_level: Annotated[
        Literal["trace", "debug", "verbose", "info", "warning", "error", "internal_error"],
        doc(
            "How much to log. `info` writes a line for each request, and `debug` also writes one for each health "
            "or metrics probe."
        ),
    ] = "info"
    log_format: Annotated[
        Literal["text", "json"], doc("The form of the log's lines. `json` writes one object on each line.")
    ] = "text"
    metric_names: Annotated[
        Literal["trtllm", "vllm"], doc("Whose names the Prometheus metrics have: TensorRT-LLM's or vLLM's.")
    ] = "trtllm"
    otlp_traces_endpoint: Annotated[
        str | None,
        doc(
            "The OpenTelemetry receiver to send a span to for each request: `grpc://host:4317`, or "
            "`http://host:4318/v1/traces`. It needs the package's `otel` extra."
        ),
    ] = None
