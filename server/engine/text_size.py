"""The longest text that is templated or tokenised."""

from ...protocol.errors import PromptTooLongError, RequestError

MAX_TEXT_BYTES = 2**23  # in UTF-8; about two million tokens of any language


def check_text(text: str) -> None:
    check_text_size(len(text))
    try:
        check_text_size(len(text.encode()))
    except UnicodeEncodeError as error:
        raise RequestError(f"the prompt is not valid Unicode at character {error.start}", "prompt") from None


def check_text_size(size: int) -> None:
    """In bytes, or in characters, which are no more."""
    if size > MAX_TEXT_BYTES:
        message = f"the prompt has at least {size} bytes of text; the limit is {MAX_TEXT_BYTES}"
        raise PromptTooLongError(message, size, MAX_TEXT_BYTES)
