"""Finding a PEFT adapter, checking its tensors against the model, and copying it. Nothing is ever unpickled."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open

from ...protocol.adapters import Adapter, AdapterIndex, FactorNames, ProjectionShape
from ...protocol.errors import ConfigError, first_line, shorten
from .adapter_config import MERGE, AdapterConfig
from .hub import find_file, find_folder, has_file
from .weight_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS

TENSOR_FILE, PICKLE_FILE = ADAPTER_WEIGHTS
FACTOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<factor>[AB])\.weight")
# They depend on the class in which transformers had wrapped the model when the adapter was trained.
WRAPPERS = re.compile(r"^((model|language_model|text_model|backbone)\.)*")
# Each as an integer, and the bits of its exponent. NaN and the infinities have all of those set.
FLOAT_TYPES = {"F32": ("<u4", 0x7F800000), "F16": ("<u2", 0x7C00), "BF16": ("<u2", 0x7F80)}
DIGEST_LENGTH = 32


class TensorHeader(NamedTuple):
    name: str
    shape: list[int]


def find_adapter(name: str, source: str, revision: str | None = None) -> tuple[AdapterConfig, Path]:
    """From a folder or a hub name. Returns the adapter's config, and the file of its tensors."""
    if os.path.isfile(os.path.expanduser(source)):
        raise _refusal(name, f"is given as the file {source}; name the folder that PEFT has saved")
    folder = find_folder(source, revision, [ADAPTER_CONFIG], [])
    config = AdapterConfig(name, folder)
    if (file := find_file(source, folder, TENSOR_FILE)) and file.is_file():
        return config, file
    if has_file(source, folder, PICKLE_FILE):
        raise ConfigError(
            f"the adapter {name} has only {PICKLE_FILE}, which is a pickle and is never read; save it as {TENSOR_FILE}"
        )
    raise ConfigError(f"the adapter {name} has no {TENSOR_FILE}; name a folder that PEFT has saved")


class AdapterCopier:
    def __init__(self, folder: Path, projections: Iterable[ProjectionShape], max_rank: int) -> None:
        """It copies into `folder`, one adapter at a time, those that fit these projections."""
        self._folder = folder
        self._projections = {WRAPPERS.sub("", projection.name): projection for projection in projections}
        self._max_rank = max_rank

    def copy(self, config: AdapterConfig, file: Path) -> Adapter:
        self._index(config, file)  # so that no more is copied than an adapter of this model can have
        draft = self._folder / "draft"
        try:
            shutil.copyfile(file, draft)
            index = msgspec.json.encode(self._index(config, draft))  # a trainer may have written to the file since
            if name := _first_non_finite(draft):
                raise _refusal(
                    config.name, f"has NaN or an infinity in {name}; check whether the training has diverged"
                )
            with draft.open("rb") as copied:
                digest = hashlib.file_digest(copied, "sha256")
            digest.update(index)
            adapter = Adapter(digest.hexdigest()[:DIGEST_LENGTH])
            if not adapter.tensor_file(self._folder).exists():  # else a runner may be reading the files
                adapter.index_file(self._folder).write_bytes(index)
                draft.replace(adapter.tensor_file(self._folder))
            return adapter
        except OSError as error:
            raise ConfigError(f"cannot copy the adapter {config.name} to {self._folder}: {error.strerror}") from None
        finally:
            draft.unlink(missing_ok=True)

    def _index(self, config: AdapterConfig, file: Path) -> AdapterIndex:
        modules = _factors_by_module(config.name, file)
        projections = {module: self._projection(config, module) for module in modules}
        index: AdapterIndex = {}
        for module, (rank, scale) in config.ranks_and_scales(modules).items():
            name, outputs, inputs = projections[module]
            if missing := {"A", "B"} - modules[module].keys():
                raise _refusal(config.name, f"lacks {module}.lora_{missing.pop()}.weight; save it again")
            a = modules[module]["A"]
            b = modules[module]["B"]
            if a.shape[1:] != [inputs] or b.shape[:-1] != [outputs]:
                raise _refusal(
                    config.name,
                    f"is for another model{_named_base(config)}: its factors for {module} have the shapes {b.shape} "
                    f"and {a.shape}, but that matrix is {[outputs, inputs]} here",
                )
            if a.shape[0] != rank or b.shape[1] != rank:
                problem = f"has factors of the shapes {b.shape} and {a.shape} for {module}, but {ADAPTER_CONFIG} gives"
                raise _refusal(config.name, f"{problem} that matrix rank {rank}; use the config that belongs to them")
            if rank > self._max_rank:
                raise _refusal(
                    config.name,
                    f"has rank {rank}, but max_lora_rank is {self._max_rank}; raise that to {config.highest_rank}",
                )
            if name in index:
                raise _refusal(config.name, f"has two pairs of factors for {name}; save it again")
            index[name] = FactorNames(a.name, b.name, scale)
        return index

    def _projection(self, config: AdapterConfig, module: str) -> ProjectionShape:
        if projection := self._projections.get(WRAPPERS.sub("", module)):
            return projection
        kinds = dict.fromkeys(name.rpartition(".")[2] for name in self._projections)
        raise _refusal(
            config.name,
            f"targets {module}, which this model lacks or which takes no adapter here. The layers' {', '.join(kinds)} "
            f"do. Serve it on the model that it was trained for{_named_base(config)}, or {MERGE}",
        )


def _factors_by_module(adapter: str, file: Path) -> dict[str, dict[str, TensorHeader]]:
    """Each module's factors, by their letter."""
    modules: dict[str, dict[str, TensorHeader]] = {}
    try:
        # A mapped file would crash this process if a trainer cut it short meanwhile.
        with safe_open(file, "numpy", backend="pread") as tensors:
            for name in sorted(tensors.keys()):
                header = tensors.get_slice(name)
                if not (match := FACTOR.fullmatch(name)):
                    raise _refusal(adapter, f"has the tensor {name}, which is no factor of a linear layer; {MERGE}")
                if header.get_dtype() not in FLOAT_TYPES:
                    raise _refusal(adapter, f"has the tensor {name} in {header.get_dtype()}; save it in 16 or 32 bits")
                modules.setdefault(match["module"], {})[match["factor"]] = TensorHeader(name, header.get_shape())
    except (SafetensorError, OSError) as error:
        raise _refusal(
            adapter, f"has a {TENSOR_FILE} that cannot be read ({first_line(error)}); save it again"
        ) from None
    if not modules:
        raise _refusal(adapter, f"has no tensors in its {TENSOR_FILE}; save it again")
    return modules


def _first_non_finite(file: Path) -> str | None:
    """It reads the bits, because NumPy has no bfloat16. The file's header has been checked."""
    with file.open("rb") as opened:
        header = json.loads(opened.read(int.from_bytes(opened.read(8), "little")))
        header.pop("__metadata__", None)
        data_start = opened.tell()
        for name, entry in header.items():
            integer, exponent = FLOAT_TYPES[entry["dtype"]]
            begin, end = entry["data_offsets"]
            opened.seek(data_start + begin)
            if (np.frombuffer(opened.read(end - begin), integer) & exponent == exponent).any():
                return str(name)
    return None


def _named_base(config: AdapterConfig) -> str:
    base = config.keys.base_model_name_or_path
    return f" ({base!r})" if base else ""


def _refusal(adapter: str, problem: str) -> ConfigError:
    return ConfigError(shorten(f"the adapter {adapter} {problem}"))
