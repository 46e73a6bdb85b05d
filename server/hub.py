"""Finding a checkpoint: a folder as it is, or a hub name through the local cache."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import disable_progress_bars

from ..protocol.errors import ConfigError, first_line

SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model", "merges.txt"]


def find_folder(name: str, revision: str | None, files: list[str] = SMALL_FILES) -> Path:
    """The folder with a checkpoint's configuration and tokenizer. A hub model's weights may not be there yet."""
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        return Path(path).absolute()
    if os.path.exists(path):
        raise ConfigError(f"{name} is a file; name a folder with config.json and safetensors weights")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise ConfigError(f"there is no folder {name}; name a checkpoint's folder, or a hub model as owner/name")
    with _hub_errors(name, revision), disable_progress_bars():
        return Path(
            huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=files, ignore_patterns="*/*")
        )


def find_file(name: str, folder: Path, file: str) -> Path | None:
    """A large file of the checkpoint in `folder`, downloaded with a progress bar if need be."""
    if not (folder / file).exists() and not os.path.isdir(os.path.expanduser(name)):
        commit = folder.name
        with _hub_errors(name, commit), contextlib.suppress(errors.RemoteEntryNotFoundError):
            huggingface_hub.hf_hub_download(name, file, revision=commit)
    return folder / file if (folder / file).exists() else None


@contextlib.contextmanager
def _hub_errors(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise ConfigError(f"{name} is gated; accept its terms on huggingface.co and set HF_TOKEN") from None
    except errors.RevisionNotFoundError:
        raise ConfigError(f"{name} has no revision {revision!r}; check the spelling") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ConfigError(
            f"{name!r} is neither a folder nor a model on the hub; check the spelling, or set HF_TOKEN if it is private"
        ) from None
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise ConfigError(
            f"{name!r} is not a folder, and cannot be fetched from the hub ({first_line(error)}); "
            "check the spelling and the network"
        ) from None
