"""Two small helpers for trio code."""

import contextlib
from collections.abc import Iterator
from functools import partial

import trio

in_thread = partial(trio.to_thread.run_sync, abandon_on_cancel=True)


@contextlib.contextmanager
def sole_error() -> Iterator[None]:
    """Nurseries wrap every error in a group. Callers should catch a lone one as what it is."""
    try:
        yield
    except BaseExceptionGroup as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        if error is group:
            raise
        raise error from error.__cause__
