"""Finding a GGUF model: a file, its shards, or one that a tag picks from a folder or a repository on the hub."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ...protocol.errors import ConfigError
from ...protocol.gguf_header import (
    MAGIC,
    GgufHeader,
    HeaderCutOffError,
    join_shards,
    parse_header,
    read_header,
)
from .hub import growing_starts, is_hub_name, list_repository
from .weight_files import WeightFiles

SHARD = re.compile(r"-(\d{5})(-of-(\d{5})\.gguf)$", re.IGNORECASE)
TAG = re.compile(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d|[A-Z]*FP\d|B?F16|F32)\w*")
NO_MODEL = re.compile(r"^\.|mmproj|^imatrix|imatrix\.gguf$", re.IGNORECASE)  # what is published beside the models


class GgufModel(NamedTuple):
    """A hub model's files may not have been downloaded yet."""

    files: WeightFiles
    header: GgufHeader  # of all shards together


def find_gguf(name: str, revision: str | None) -> GgufModel | None:
    """None if the name may stand for a checkpoint in Hugging Face's format."""
    path = Path(os.path.expanduser(name)).absolute()
    if os.path.isdir(path):
        return _the_only_model(name, None, path, _list_folder(path))
    if os.path.isfile(path):
        return _open(name, None, path.parent, path.name) if _is_gguf(path) else None

    place, _, tag = name.rpartition(":")
    if place and os.path.isdir(folder := Path(os.path.expanduser(place)).absolute()):
        return _open(name, None, folder, _pick(place, tag, _list_folder(folder)))
    if place and is_hub_name(place):
        folder, files = list_repository(place, revision)
        return _open(name, place, folder, _pick(place, tag, files))
    if _has_suffix(name):
        raise ConfigError(f"there is no file {name}; check the path, or name a file on the hub as owner/name:Q4_K_M")
    return None


def find_untagged_gguf(repository: str, commit: str) -> GgufModel | None:
    """None unless the repository has its weights only as GGUF."""
    return _the_only_model(repository, repository, *list_repository(repository, commit))


def _has_suffix(file: str) -> bool:
    return file.lower().endswith(".gguf")


def _is_gguf(path: Path) -> bool:
    """Some tools keep their files under a hash, without a suffix."""
    if _has_suffix(path.name):
        return True
    try:
        with path.open("rb") as source:
            return source.read(len(MAGIC)) == MAGIC
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None


def _list_folder(folder: Path) -> list[str]:
    """A repository keeps each set of shards in a folder of its own."""
    nested = [path for path in folder.glob("*/*") if _has_suffix(path.name)]
    return [path.relative_to(folder).as_posix() for path in [*folder.glob("*"), *nested]]


def _the_only_model(name: str, repository: str | None, folder: Path, files: list[str]) -> GgufModel | None:
    models = _first_shards(files)
    has_other_weights = "config.json" in files and any(file.endswith((".safetensors", ".bin")) for file in files)
    if has_other_weights or not models:
        return None
    if len(models) > 1:
        raise ConfigError(f"{name} has several GGUF models; name one as {name}:TAG, with one of {_tags(models)}")
    return _open(name, repository, folder, models[0])


def _first_shards(files: Iterable[str]) -> list[str]:
    """One name for each model."""
    models = [file for file in files if _has_suffix(file) and not NO_MODEL.search(PurePosixPath(file).name)]
    return sorted({_shards(file)[0] for file in models})


def _shards(file: str) -> list[str]:
    """The names of all shards, from that of any of them."""
    shard = SHARD.search(file)
    if not shard or not int(shard[3]):
        return [file]
    return [f"{file[: shard.start()]}-{number:05}{shard[2]}" for number in range(1, int(shard[3]) + 1)]


def _tag(file: str) -> str:
    """The type that a file's name gives, such as Q4_K_M. Otherwise its name must serve."""
    return str([file, *TAG.findall(PurePosixPath(file).name.upper())][-1])


def _tags(models: list[str]) -> str:
    tags = [_tag(file) for file in models]
    return ", ".join(sorted(tag if tags.count(tag) == 1 else file for tag, file in zip(tags, models, strict=True)))


def _pick(place: str, tag: str, files: list[str]) -> str:
    """The tag is a type, in either case, or a file's whole name."""
    if tag in files and _has_suffix(tag):
        return tag
    models = _first_shards(files)
    if not models:
        raise ConfigError(f"{place} has no GGUF files for the tag {tag!r} to pick from; name it without a tag")
    picked = [file for file in models if _tag(file) == tag.upper()]
    picked = picked or [file for file in models if _tag(file) == f"UD-{tag.upper()}"]
    if not picked:
        raise ConfigError(f"{place} has no GGUF file with the tag {tag!r}; use one of {_tags(models)}")
    if len(picked) > 1:
        raise ConfigError(
            f"{place} has several GGUF files with the tag {tag!r}; in its place put one of {_tags(picked)}"
        )
    return picked[0]


def _open(name: str, repository: str | None, folder: Path, file: str) -> GgufModel:
    files = WeightFiles(repository or name, folder, tuple(_shards(file)))
    return GgufModel(files, join_shards([_read_shard(repository, folder, shard) for shard in files.names]))


def _read_shard(repository: str | None, folder: Path, file: str) -> GgufHeader:
    if (folder / file).exists():
        return read_header(str(folder / file))
    if repository:
        has_started = False
        for start in growing_starts(repository, folder, file):
            has_started = True
            try:
                return parse_header(f"{repository}/{file}", start)
            except HeaderCutOffError:
                continue
        if has_started:
            raise ConfigError(f"{repository}/{file} is cut off or damaged within its header; use another file")
    raise ConfigError(f"{repository or folder} lacks {file}; a model needs all its shards in one folder")
