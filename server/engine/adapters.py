"""The LoRA adapters that requests can choose: by name, or by the path of their folder."""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from ...protocol.adapters import Adapter, ProjectionShape, ServedAdapters
from ...protocol.config.engine import EngineConfig
from ...protocol.config.lora import MAX_NAMED_ADAPTERS
from ...protocol.errors import ConfigError, RequestError, shorten
from ..checkpoint.adapter_config import AdapterConfig
from ..checkpoint.adapter_files import TENSOR_FILE, AdapterCopier, find_adapter
from ..checkpoint.weight_files import ADAPTER_CONFIG
from ..log import log
from .cancellation import Wait, announce_wait

PARAM = "lora_request"
MAX_NAME_LENGTH = 1024
MAX_PATH_LENGTH = 4096

AdapterName = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_LENGTH, pattern=r"\A[^\x00-\x1f\x7f]*\Z")]
AdapterPath = Annotated[str, Meta(max_length=MAX_PATH_LENGTH, pattern=r"\A[^\x00-\x1f\x7f]*\Z")]
FoundAdapter = tuple[AdapterConfig, Path]


class LoRARequest(Struct, forbid_unknown_fields=True):
    """The adapter for a request. Without `lora_path`, it is one that the engine knows as `lora_name`."""

    lora_name: AdapterName
    lora_int_id: int = 0  # it is ignored, since adapters are told apart by their content
    lora_path: AdapterPath = ""  # a folder or a hub name
    lora_ckpt_source: Literal["hf"] = "hf"
    base_model_name: str | None = None  # vLLM's, and ignored
    load_inplace: bool = False  # likewise: a folder is always read again if its files have changed

    def __post_init__(self) -> None:
        if isinstance(self.lora_path, os.PathLike):
            self.lora_path = os.fspath(self.lora_path)


class Adapters:
    """Adapters by name. This base class cannot load any, and serves a router and an engine without adapters."""

    def __init__(self, served: ServedAdapters = ServedAdapters()) -> None:  # noqa: B008
        self.served = served
        self.by_name = served.by_name  # it is replaced and never changed, so any thread may read it

    def choose(self, request: LoRARequest | None) -> Adapter | None:
        if not request:
            return self.served.default
        self._check_enabled()
        if request.lora_path:
            return self._from_path(request.lora_name, request.lora_path)
        if adapter := self._find(request.lora_name):
            return adapter
        raise RequestError(f"there is no adapter named {request.lora_name!r}; give its lora_path", PARAM)

    def name_at_start(self, path: str) -> str | None:
        """The name of the adapter that was loaded from this folder at the start, if one was."""
        return None

    def load(self, name: str, path: str, replace: bool) -> None:
        raise self._cannot_load()

    def unload(self, name: str) -> None:
        raise self._cannot_load()

    def _find(self, name: str) -> Adapter | None:
        return self.by_name.get(name)

    def _from_path(self, name: str, path: str) -> Adapter:
        raise self._cannot_load()

    def _check_enabled(self) -> None:
        if not self.served.is_enabled:
            raise RequestError("adapters are off; start the engine with enable_lora", PARAM)

    def _cannot_load(self) -> RequestError:
        self._check_enabled()
        return RequestError("a router has only the adapters that its servers were started with; name one", PARAM)


class RequestedAdapter(NamedTuple):
    adapter: Adapter
    stamp: list[tuple[int, int, int]] | None  # of its files, when they were read


class AdapterLibrary(Adapters):
    """An engine's adapters. Loading one reads files, so it must not be done on the event loop.

    A request holds its `Adapter` from the moment that it is checked. So unloading or replacing a name changes only
    later requests, and a copy is deleted only when no name and no request is left that has it.
    """

    def __init__(self, config: EngineConfig, projections: tuple[ProjectionShape, ...]) -> None:
        options = config.lora_config
        assert options.lora_cache_dir
        super().__init__()
        self._model = config.model
        self._folder = Path(options.lora_cache_dir)
        self._copier = AdapterCopier(self._folder, projections, options.max_lora_rank)
        self._most_requested = options.max_cpu_loras
        self._names_at_start: dict[str, str] = {}  # by absolute path
        self._requested: dict[tuple[str, str], RequestedAdapter] = {}  # by name and path; least recently used first
        self._alive = weakref.WeakValueDictionary[str, Adapter]()  # by digest
        self._loading = threading.Lock()
        self._using_requested = threading.Lock()

    def start(self, named: Mapping[str, FoundAdapter], default: FoundAdapter | None, is_enabled: bool) -> None:
        self.by_name = {name: self._copy(*found) for name, found in named.items()}
        self._names_at_start = {os.path.abspath(file.parent): name for name, (_, file) in named.items()}
        self.served = ServedAdapters(self.by_name, default and self._copy(*default), is_enabled)

    def name_at_start(self, path: str) -> str | None:
        return self._names_at_start.get(os.path.abspath(path))

    def load(self, name: str, path: str, replace: bool) -> None:
        self._check_enabled()
        announce_wait(Wait.ADAPTER)
        with self._loading, _as_request_error("lora_path"):
            if name in self.by_name and not replace:
                raise RequestError(
                    f"the adapter {name!r} is loaded already; set load_inplace to replace it", "lora_name"
                )
            if name not in self.by_name and len(self.by_name) >= MAX_NAMED_ADAPTERS:
                raise RequestError(f"{MAX_NAMED_ADAPTERS} adapters are loaded, which is the limit; unload one")
            self.by_name = self.by_name | {name: self._copy(*find_adapter(name, path))}
            self._delete_unused_copies()

    def unload(self, name: str) -> None:
        announce_wait(Wait.ADAPTER)
        with self._loading:
            self.by_name = {other: adapter for other, adapter in self.by_name.items() if other != name}
            self._delete_unused_copies()

    def _find(self, name: str) -> Adapter | None:
        with self._using_requested:
            requested = [entry.adapter for (other, _), entry in self._requested.items() if other == name]
        return super()._find(name) or (requested[-1] if requested else None)

    def _from_path(self, name: str, path: str) -> Adapter:
        if adapter := self._still_valid(name, path):
            return adapter
        announce_wait(Wait.ADAPTER)
        with self._loading, _as_request_error(PARAM):
            if adapter := self._still_valid(name, path):  # another request has loaded it meanwhile
                return adapter
            stamp = _stamp(path)
            adapter = self._copy(*find_adapter(name, path))
            with self._using_requested:
                self._requested[name, path] = RequestedAdapter(adapter, stamp)
                if len(self._requested) > self._most_requested:
                    del self._requested[next(iter(self._requested))]
            self._delete_unused_copies()
            return adapter

    def _still_valid(self, name: str, path: str) -> Adapter | None:
        """The copy serves until the files change. It also does once they are deleted."""
        stamp = _stamp(path)
        with self._using_requested:
            if not (entry := self._requested.pop((name, path), None)):
                return None
            self._requested[name, path] = entry
        return entry.adapter if stamp in (None, entry.stamp) else None

    def _copy(self, config: AdapterConfig, file: Path) -> Adapter:
        adapter = self._copier.copy(config, file)
        if config.ignored_keys:
            ignored = shorten(", ".join(map(repr, config.ignored_keys)))
            log.warning("the adapter %s has settings that are ignored: %s in %s", config.name, ignored, ADAPTER_CONFIG)
        base = config.keys.base_model_name_or_path
        if base and Path(base).name.lower() != Path(os.path.abspath(self._model)).name.lower():
            log.warning("the adapter %s was trained for %.200r, and is served on %s", config.name, base, self._model)
        return self._alive.setdefault(adapter.digest, adapter)

    def _delete_unused_copies(self) -> None:
        in_use = set(self._alive)  # once, since a request that ends meanwhile would leave half of a copy
        for file in self._folder.iterdir():
            if file.stem not in in_use:
                file.unlink()


def _stamp(path: str) -> list[tuple[int, int, int]] | None:
    """What changes when an adapter is saved again. None if the files are not there."""
    try:
        files = [os.stat(os.path.expanduser(os.path.join(path, name))) for name in (ADAPTER_CONFIG, TENSOR_FILE)]
    except OSError:
        return None
    return [(file.st_ino, file.st_size, file.st_ctime_ns) for file in files]


@contextlib.contextmanager
def _as_request_error(param: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise RequestError(str(error), param) from None
    except OSError as error:
        raise RequestError(f"cannot read the adapter: {error}", param) from None
