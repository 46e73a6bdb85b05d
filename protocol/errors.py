"""Errors that users see. Each message is one line that names the cause and, where there is one, the remedy."""

MAX_MESSAGE_CHARACTERS = 1000
MAX_PARAM_CHARACTERS = 100


class EngineError(Exception):
    """The base of every error that the engine raises on purpose."""


class ConfigError(EngineError, ValueError):
    """The engine cannot start with this model or these options."""


class RequestError(EngineError, ValueError):
    """A request was refused. No other request is affected."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(shorten(message))  # it may quote the request
        self.param = param and param[:MAX_PARAM_CHARACTERS]
        self.code = code


class PromptTooLongError(RequestError):
    def __init__(self, message: str, tokens: int, limit: int) -> None:
        super().__init__(message, "prompt", "context_length_exceeded")
        self.tokens = tokens
        self.limit = limit

    def __reduce__(self) -> tuple[type, tuple[str, int, int]]:
        return type(self), (str(self), self.tokens, self.limit)


class OverloadedError(EngineError):
    """The queue is full. The same request may be sent again later."""


class UnavailableError(EngineError):
    """The engine takes no requests: it is starting, shutting down or has failed."""


class GenerationError(EngineError):
    """A request was accepted, but could not be completed."""


class DeadlineError(GenerationError):
    """A request's own timeout passed before it had any result to return."""


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit into one of ours."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)


def shorten(message: str) -> str:
    """Without its middle, if it is long: a cause stands at the start, and a remedy at the end."""
    half = MAX_MESSAGE_CHARACTERS // 2
    return message if len(message) <= MAX_MESSAGE_CHARACTERS else f"{message[:half]}...{message[-half:]}"
