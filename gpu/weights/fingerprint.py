"""A digest of every byte of a runner's weights, by which its replacement and its peers are checked."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from ...protocol.errors import ConfigError, first_line
from ...protocol.gguf_header import GgufTensor, read_header
from ...protocol.host_limits import usable_cores
from ...protocol.messages import Fingerprint, Loading
from ...protocol.model_info import ModelInfo
from ..parallel.world import World
from .files import FileTensor, list_tensors
from .gguf_tensors import map_bytes

# What transformers reads beside the weights, each time that it loads a model.
LOADER_FILES = "config.json", "adapter_config.json", "model.safetensors.index.json", "*.py"
BYTES_AT_ONCE = 2**24


class CheckpointFiles:
    """Made before the weights are loaded, so that a file that is written to meanwhile does not go unnoticed."""

    def __init__(self, model: ModelInfo) -> None:
        self._files = {
            "weights": model.weight_files,
            "drafter": model.drafter.weight_files if model.drafter else (),
            "code": _loader_files(model),
        }
        models = [model, model.drafter] if model.drafter else [model]
        self._gguf_files = {file for info in models if info.gguf_types for file in info.weight_files}
        self._versions = self._current_versions()

    def fingerprint(self, world: World, report: Callable[[Loading], None]) -> Fingerprint:
        """The ranks of a host share the work. A digest is a sum, so it does not matter who adds which tensor."""
        local = world.on_all_ranks(lambda: self._digest_share(world, report))
        sums = {host: Counter[str]() for host in world.hosts}
        for host, digests in zip(world.hosts, world.all_gather_object(local), strict=True):
            sums[host].update({part: int(digest, 16) for part, digest in digests.items()})
        first, *others = sums
        for other in others:
            if sums[other] != sums[first]:
                raise ConfigError(f"the hosts {first} and {other} have different copies of the checkpoint")
        return Fingerprint(**{part: f"{total % 2**128:032x}" for part, total in sums[first].items()})

    def _digest_share(self, world: World, report: Callable[[Loading], None]) -> dict[str, str]:
        shares = {part: files[world.index_on_host :: world.on_this_host] for part, files in self._files.items()}
        digests = {part: f"{_digest(files, self._gguf_files, report):x}" for part, files in shares.items()}
        self.check_unchanged()
        return digests

    def check_unchanged(self) -> None:
        for file, version in self._current_versions().items():
            if version != self._versions[file]:
                raise ConfigError(f"{file} was changed while it was being loaded; start again once it is complete")

    def _current_versions(self) -> dict[str, object]:
        return {file: _version(file) for files in self._files.values() for file in files}


def _loader_files(model: ModelInfo) -> tuple[str, ...]:
    if not model.foreign:
        return ()
    folder = Path(model.weight_files[0]).parent
    return tuple(sorted(str(path) for pattern in LOADER_FILES for path in folder.glob(pattern)))


def _version(file: str) -> object:
    try:
        status = os.stat(file)
    except OSError:
        return None  # the loader says what is missing
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _digest(files: Sequence[str], gguf_files: set[str], report: Callable[[Loading], None]) -> int:
    total = 0
    for done, file in enumerate(files):
        report(Loading("Fingerprinting weights", done, len(files)))
        try:
            if file in gguf_files:
                total += _digest_gguf(file)
            else:
                total += _digest_tensors(file) if file.endswith(".safetensors") else _digest_bytes(file)
        except OSError as error:
            raise ConfigError(f"cannot read {file} ({first_line(error)})") from None
    return total


def _digest_tensors(file: str) -> int:
    """Tensor by tensor, so that it makes no difference how a checkpoint is cut into files."""

    def digest(tensor: FileTensor) -> int:
        hasher = xxhash.xxh3_128(f"{tensor.name} {tensor.dtype} {list(tensor.shape)}".encode())
        hasher.update(tensor.map_bytes().numpy().data)
        return hasher.intdigest()

    with ThreadPoolExecutor(usable_cores()) as pool:
        return sum(pool.map(digest, list_tensors([file])))


def _digest_gguf(file: str) -> int:
    """Tensor by tensor too. The file's keys are read only once, by the front process."""

    def digest(tensor: GgufTensor) -> int:
        hasher = xxhash.xxh3_128(f"{tensor.name} {tensor.type} {list(tensor.shape)}".encode())
        for start in range(0, tensor.nbytes, BYTES_AT_ONCE):
            hasher.update(map_bytes(tensor, start, min(start + BYTES_AT_ONCE, tensor.nbytes)).data)
        return hasher.intdigest()

    with ThreadPoolExecutor(usable_cores()) as pool:
        return sum(pool.map(digest, read_header(file).tensors.values()))


def _digest_bytes(file: str) -> int:
    hasher = xxhash.xxh3_128(Path(file).name.encode())
    with open(file, "rb") as source:
        while data := source.read(BYTES_AT_ONCE):
            hasher.update(data)
    return hasher.intdigest()
