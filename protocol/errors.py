"""Errors that users see. Each message is one line that names the cause and, where there is one, the remedy."""


class EngineError(Exception):
    """The base of every error that the engine raises on purpose."""


class ConfigError(EngineError, ValueError):
    """The engine cannot start with this model or these options."""


class RequestError(EngineError, ValueError):
    """A request was refused. No other request is affected."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class PromptTooLongError(RequestError):
    def __init__(self, message: str, tokens: int, limit: int) -> None:
        super().__init__(message, "prompt", "context_length_exceeded")
        self.tokens, self.limit = tokens, limit

    def __reduce__(self) -> tuple[type, tuple[str, int, int]]:
        return type(self), (str(self), self.tokens, self.limit)


class OverloadedError(EngineError):
    """The queue is full. The same request may be sent again later."""


class UnavailableError(EngineError):
    """The engine takes no requests: it is starting, shutting down or has failed."""


class GenerationError(EngineError):
    """A request was accepted, but could not be completed."""


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit into one of ours."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)
