"""Saying why a foreign model cannot run. Its code can raise anything, and most of that would tell a user nothing."""

import contextlib
import re
import traceback
from collections.abc import Iterator

import torch
from huggingface_hub.errors import StrictDataclassError

from ....protocol.errors import ConfigError, first_line

# While it builds and loads a model, transformers raises these on purpose, with a text that is meant for its users.
EXPLAINED_ERRORS = ValueError, ImportError, OSError
MODEL_FILE = re.compile(r"/(modeling|configuration)_\w+(?<!utils)\.py$")


class UnfitError(Exception):
    """We would not compute this architecture rightly. The text says why."""


def unsupported(model: str, architecture: object, reason: str) -> ConfigError:
    return ConfigError(f"{model} has the architecture {architecture!r}, which is not supported: {reason}")


@contextlib.contextmanager
def refusing(model: str, architecture: object) -> Iterator[None]:
    """Turns any error into a refusal of the model."""
    try:
        yield
    except ConfigError:
        raise
    except UnfitError as error:
        raise unsupported(model, architecture, f"{error}; use a model of another architecture") from None
    except (MemoryError, torch.OutOfMemoryError):
        raise ConfigError(f"there is too little memory to load {model}; use a smaller model") from None
    except StrictDataclassError as error:
        raise ConfigError(f"config.json of {model}: {first_line(error.__cause__ or error)}; correct it") from None
    except EXPLAINED_ERRORS as error:
        raise ConfigError(f"{model} cannot run through transformers' code: {first_line(error)}") from None
    except Exception as error:
        raise ConfigError(
            f"{model} has the architecture {architecture!r}, which cannot be built from its files "
            f"(transformers fails in {_failed_function(error)}); check its config.json, or download it again"
        ) from None


@contextlib.contextmanager
def on_trial() -> Iterator[None]:
    """Whatever goes wrong while a model runs with our parts in it shows that it does not suit them."""
    try:
        yield
    except (UnfitError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise UnfitError(f"its {_failed_function(error)} does not work with our attention and matmuls") from None


def _failed_function(error: Exception) -> str:
    """The innermost one in the model's own files."""
    functions = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    own = [code for code in functions if MODEL_FILE.search(code.co_filename)]
    return (own or functions)[-1].co_qualname.partition(".<locals>")[0]
