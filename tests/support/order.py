"""The same order of tasks in every run."""

import contextlib

import trio


@contextlib.contextmanager
def repeatable_trio(seed):
    """trio shuffles its tasks on purpose, and only these private names make the shuffle repeatable."""
    run = trio._core._run
    run._ALLOW_DETERMINISTIC_SCHEDULING = True
    run._r.seed(seed)
    try:
        yield
    finally:
        run._ALLOW_DETERMINISTIC_SCHEDULING = False
