"""Finding a checkpoint: a folder as it is, or a hub name through the local cache."""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import disable_progress_bars

from ...protocol.errors import ConfigError, first_line

log = logging.getLogger("actors_engine")

# Only what is read is asked for. Offline, the cache counts as incomplete if it lacks anything that is asked for.
MODEL_FILES = ("config.json", "generation_config.json", "model.safetensors.index.json")
OTHER_TOOLS_FILES = ("hf_quant_config.json", "adapter_config.json")  # transformers leaves these on the hub
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
MORE_TEMPLATES = ("additional_chat_templates/*.jinja",)


def find_folder(
    name: str, revision: str | None, needed: Sequence[str] = TOKENIZER_FILES, wanted: Sequence[str] = MORE_TEMPLATES
) -> Path:
    """The checkpoint's folder, with those of the named files that it has. A hub model's weights may not be there yet.

    If the hub cannot be reached, a cache that lacks only `wanted` files will do.
    """
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        return Path(path).absolute()
    if os.path.exists(path):
        raise ConfigError(f"{name} is a file; name a folder with config.json and safetensors weights")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise ConfigError(f"there is no folder {name}; name a checkpoint's folder, or a hub model as owner/name")
    with _hub_errors(name, revision):
        try:
            return _snapshot(name, revision, [*needed, *wanted])
        except errors.LocalEntryNotFoundError as lack:
            try:
                folder = _snapshot(name, revision, needed, local_files_only=True)
            except errors.LocalEntryNotFoundError:
                raise lack from None
            log.warning("going on without some files of %s: %s", name, first_line(lack))
            return folder


def is_on_the_hub(name: str) -> bool:
    return not os.path.isdir(os.path.expanduser(name))


def find_file(name: str, folder: Path, file: str) -> Path | None:
    """A large file of the checkpoint in `folder`, downloaded with a progress bar if need be."""
    if not (folder / file).exists() and is_on_the_hub(name):
        commit = folder.name
        with _hub_errors(name, commit), contextlib.suppress(errors.RemoteEntryNotFoundError):
            huggingface_hub.hf_hub_download(name, file, revision=commit)
    return folder / file if (folder / file).exists() else None


def has_file(name: str, folder: Path, file: str) -> bool:
    """Without downloading it."""
    if (folder / file).exists() or not is_on_the_hub(name):
        return (folder / file).exists()
    with contextlib.suppress(Exception):  # whatever keeps us from the hub, the cache's listing may still tell
        return file in huggingface_hub.list_repo_files(name, revision=folder.name)
    try:
        _snapshot(name, folder.name, [file], local_files_only=True)
    except errors.LocalEntryNotFoundError:
        return True
    return False


def _snapshot(name: str, revision: str | None, files: Sequence[str], local_files_only: bool = False) -> Path:
    # A pattern's * also matches slashes.
    too_deep = "*/*/*" if any("/" in file for file in files) else "*/*"
    with disable_progress_bars():
        folder = huggingface_hub.snapshot_download(
            name,
            revision=revision,
            allow_patterns=list(files),
            ignore_patterns=too_deep,
            local_files_only=local_files_only,
        )
    return Path(folder)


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
