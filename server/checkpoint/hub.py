"""Finding a checkpoint: a folder as it is, or a hub name through the local cache."""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import disable_progress_bars

from ...protocol.errors import ConfigError, first_line

log = logging.getLogger("actors_engine")
# The library warns if a repository has none of the files that are asked for, but many of those are optional.
logging.getLogger("huggingface_hub._snapshot_download").addFilter(
    lambda record: not record.getMessage().startswith("No files matched")
)

# Only what is read is asked for. Offline, the cache counts as incomplete if it lacks anything that is asked for.
MODEL_FILES = ("config.json", "generation_config.json", "model.safetensors.index.json")
# transformers leaves these on the hub.
OTHER_TOOLS_FILES = ("hf_quant_config.json", "quantize_config.json", "adapter_config.json")
TOKENIZER_FILES = (
    "tokenizer.json",
    "tiktoken.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
PROCESSOR_TEMPLATE_FILES = ("processor_config.json", "chat_template.json")  # the first outranks the second
MORE_TEMPLATES = ("additional_chat_templates/*.jinja", *PROCESSOR_TEMPLATE_FILES)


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
        raise ConfigError(
            f"{name} is a file, but not a GGUF file; name one, or a folder with config.json and safetensors weights"
        )
    if not is_hub_name(name):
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


def is_hub_name(name: str) -> bool:
    """Whether it has the form of one."""
    return not name.startswith(("/", ".", "~")) and name.count("/") <= 1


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


def list_repository(name: str, revision: str | None) -> tuple[Path, list[str]]:
    """Its folder in the cache, and the names of its files. If the hub cannot be reached, those in the cache."""
    with _hub_errors(name, revision):
        folder = _snapshot(name, revision, [])
    with contextlib.suppress(Exception):  # whatever keeps us from the hub
        return folder, huggingface_hub.list_repo_files(name, revision=folder.name)
    log.warning("the hub cannot be reached, so only the cached files of %s are known", name)
    return folder, [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def growing_starts(name: str, folder: Path, file: str) -> Iterator[bytes]:
    """Ever longer starts of a large file, until the caller has enough. None if the repository lacks the file."""
    address = huggingface_hub.hf_hub_url(name, file, revision=folder.name)
    with _hub_errors(name, folder.name), contextlib.suppress(errors.RemoteEntryNotFoundError):
        options: dict[str, Any] = {"follow_redirects": True, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
        with huggingface_hub.get_session().stream("GET", address, headers=build_hf_headers(), **options) as response:
            huggingface_hub.hf_raise_for_status(response)
            start = bytearray()
            yielded = 0
            for chunk in response.iter_bytes():
                start += chunk
                if len(start) >= 2 * yielded:
                    yielded = len(start)
                    yield bytes(start)
            yield bytes(start)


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
