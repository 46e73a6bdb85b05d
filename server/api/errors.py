"""Errors, in the shape that each API's clients act on."""

from ...protocol.errors import (
    DeadlineError,
    EngineError,
    OverloadedError,
    PromptTooLongError,
    RequestError,
    UnavailableError,
)
from .bodies import Json

ANTHROPIC_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class StatusError(RequestError):
    """A refusal that is not a 400."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message, None, code)
        self.status = status


def status_of(error: EngineError) -> int:
    if isinstance(error, RequestError):
        return error.status if isinstance(error, StatusError) else 400
    if isinstance(error, DeadlineError):
        return 408
    return 429 if isinstance(error, OverloadedError) else 503 if isinstance(error, UnavailableError) else 500


def openai_error(error: EngineError) -> Json:
    """TensorRT-LLM's clients look for the same fields at the top, with the status as the code."""
    status = status_of(error)
    kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    param, code = (error.param, error.code) if isinstance(error, RequestError) else (None, None)
    fields = {"message": str(error), "type": kind, "param": param}
    return {"error": fields | {"code": code}, "object": "error", **fields, "code": status}


def anthropic_error(error: EngineError) -> Json:
    status = status_of(error)
    fields: Json = {
        "type": ANTHROPIC_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error"),
        "message": str(error),
    }
    if isinstance(error, PromptTooLongError):  # agents compact their history on these very words
        fields["message"] = f"prompt is too long: {error.tokens} tokens > {error.limit} maximum"
    elif isinstance(error, RequestError):
        if error.param and error.param not in str(error):
            fields["message"] = f"{error.param}: {error}"
        if error.code:
            fields["details"] = {"error_code": error.code}
    return {"type": "error", "error": fields}


def error_body(path: str, error: EngineError) -> Json:
    return anthropic_error(error) if path.startswith("/v1/messages") else openai_error(error)
