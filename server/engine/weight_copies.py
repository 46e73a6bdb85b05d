"""The engine's own copies of updates. Trainers delete or overwrite theirs, and a new runner must still find them."""

import contextlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from ...protocol.errors import ConfigError, first_line
from ...protocol.home import cache_home
from ..checkpoint.weight_files import INDEX_FILE

NamedTensors = Mapping[str, Any] | Iterable[tuple[str, Any]]
SHARD_BYTES = 2**30  # of named tensors, which are held in host memory until their file is written
PREFIX = "actors-engine-weights-"
LOCK_FILE = "lock"
SECONDS_TO_LOCK = 60  # a younger folder without a copy may belong to an engine that is about to lock it


class WeightCopy(NamedTuple):
    folder: Path
    files: tuple[str, ...]

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


@contextlib.contextmanager
def folder_for_copies(option: str | None) -> Iterator[Path]:
    """It is locked while the engine lives, so a later engine can tell the folders of those that were killed."""
    parent = Path(option).expanduser().absolute() if option else cache_home() / "updates"
    with contextlib.ExitStack() as stack:
        try:
            parent.mkdir(parents=True, exist_ok=True)
            _remove_abandoned(parent)
            # Not a TemporaryDirectory, which a trainer's forked child would remove as it exits.
            folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            stack.enter_context(FileLock(folder / LOCK_FILE, thread_local=False))
        except OSError as error:
            raise ConfigError(f"cannot keep updates in {parent} ({error.strerror}); set weight_copies_dir") from None
        yield folder


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError, Timeout):
            if time.time() - folder.stat().st_mtime > SECONDS_TO_LOCK or any(map(Path.is_dir, folder.iterdir())):
                with FileLock(folder / LOCK_FILE, timeout=0):
                    shutil.rmtree(folder)


def copy_files(parent: Path, sources: Sequence[Path], loader_files: Mapping[str, bytes]) -> WeightCopy:
    before = _states(sources)
    for source in sources:
        if source.suffix == ".safetensors":
            _tensor_names(source)  # which refuses a damaged file before any is copied
    with _new_folder(parent) as folder:
        for source in sources:
            shutil.copyfile(source, folder / source.name)
        if _states(sources) != before:
            raise ConfigError(f"{sources[0].parent} changed while it was being copied; try again once it is complete")
        return _complete(folder, [folder / source.name for source in sources], loader_files)


def write_tensors(parent: Path, tensors: NamedTensors, loader_files: Mapping[str, bytes]) -> WeightCopy:
    from safetensors.torch import save_file  # it imports torch, which a caller with tensors has done already

    files = []
    with _new_folder(parent) as folder:
        for number, shard in enumerate(_shards(tensors), 1):
            files.append(folder / f"tensors-{number:05}.safetensors")
            save_file(shard, files[-1], metadata={"format": "pt"})
            shard.clear()
        if not files:
            raise ConfigError("there are no tensors; pass all of the model's, as its state_dict() has them")
        return _complete(folder, files, loader_files)


def _complete(folder: Path, files: Sequence[Path], loader_files: Mapping[str, bytes]) -> WeightCopy:
    """A model that transformers loads needs an index too, and the config and code that the engine started with."""
    if loader_files:
        weight_map = {name: file.name for file in files for name in _tensor_names(file)}
        (folder / INDEX_FILE).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
        for name, content in loader_files.items():
            (folder / name).write_bytes(content)
    return WeightCopy(folder, tuple(map(str, files)))


def _shards(tensors: NamedTensors) -> Iterator[dict[str, Any]]:
    if not isinstance(tensors, Iterable):
        raise ConfigError(f"the weights are a {type(tensors).__name__}; pass a folder, or a model's state_dict()")
    names = set[str]()
    shard: dict[str, Any] = {}
    nbytes = 0
    for entry in tensors.items() if isinstance(tensors, Mapping) else tensors:
        name, tensor = _on_the_host(entry)
        if name in names:
            raise ConfigError(f"tensor {name} is given twice")
        names.add(name)
        shard[name] = tensor
        nbytes += tensor.nbytes
        if nbytes >= SHARD_BYTES:
            yield shard
            shard = {}
            nbytes = 0
    if shard:
        yield shard


def _on_the_host(entry: Any) -> tuple[str, Any]:
    """Always a copy: tied tensors cannot be saved as they are, and a generator may use one buffer for all."""
    match entry:
        case (str(name), tensor) if hasattr(tensor, "full_tensor"):
            raise ConfigError(f"tensor {name} is sharded; gather it with full_tensor()")
        case (str(name), tensor) if hasattr(tensor, "detach"):
            if tensor.is_meta:
                raise ConfigError(f"tensor {name} is on the meta device, and has no values")
            return name, tensor.detach().to("cpu", copy=True).contiguous()
    raise ConfigError("the weights must be pairs of a name and a tensor of torch, as a model's state_dict() has them")


@contextlib.contextmanager
def _new_folder(parent: Path) -> Iterator[Path]:
    """It is removed again if anything goes wrong."""
    with contextlib.ExitStack() as on_failure:
        try:
            folder = Path(tempfile.mkdtemp(dir=parent))
            on_failure.callback(shutil.rmtree, folder, ignore_errors=True)
            yield folder
        except (OSError, SafetensorError) as error:
            raise ConfigError(f"cannot copy the weights to {parent.parent} ({first_line(error)})") from None
        on_failure.pop_all()


def _tensor_names(file: Path) -> list[str]:
    try:
        # A mapped file would crash this process if a trainer cut it short meanwhile.
        with safe_open(file, "numpy", backend="pread") as opened:
            return list(opened.keys())
    except (SafetensorError, OSError) as error:
        raise ConfigError(f"cannot read {file} ({first_line(error)}); try again once it is complete") from None


def _states(files: Sequence[Path]) -> list[tuple[int, int, int]]:
    try:
        return [(status.st_ino, status.st_size, status.st_mtime_ns) for status in map(os.stat, files)]
    except OSError as error:
        raise ConfigError(f"cannot read {error.filename}: {error.strerror}") from None
