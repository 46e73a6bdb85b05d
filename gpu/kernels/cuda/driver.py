"""All that needs a real GPU."""

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ....protocol.errors import ConfigError, first_line
from ...device import Download, Page
from .gpu import Gpu
from .tiles import Card

TIMED_RUNS = 10


class NvidiaGpu(Gpu):
    """To be used by the thread that made it, except for `staging`, `move` and the end of a download."""

    def __init__(self) -> None:
        super().__init__()
        self.place = torch.device("cuda", torch.cuda.current_device())
        properties: Any = torch.cuda.get_device_properties(self.place)
        self.card = Card(
            10 * properties.major + properties.minor,
            properties.multi_processor_count,
            properties.shared_memory_per_block_optin,
        )
        self.name = f"sm_{self.card.capability} with {self.card.shared_bytes // 1024} KiB"
        self._steps, self._copies = _streams(self.place)
        self._mirrors: dict[tuple[int, torch.Size, torch.dtype], Tensor] = {}
        torch.cuda.synchronize()
        torch.cuda.set_stream(self._steps)  # the default stream cannot be captured

    def upload(self, array: NDArray[Any]) -> Tensor:
        # torch keeps pinned memory from being used again until the copy has run.
        return torch.from_numpy(array).pin_memory().to(self.place, non_blocking=True)

    def download(self, *tensors: Tensor) -> Download:
        mirrors = [self._mirror(tensor).copy_(tensor, non_blocking=True) for tensor in tensors]
        copied = self._steps.record_event()

        def arrays() -> list[NDArray[Any]]:
            copied.synchronize()
            return [mirror.numpy() for mirror in mirrors]

        return arrays

    def _mirror(self, tensor: Tensor) -> Tensor:
        """It is kept: freeing pinned memory records an event, which would spoil a capture on another thread."""
        key = tensor.data_ptr(), tensor.shape, tensor.dtype
        if key not in self._mirrors:
            self._mirrors[key] = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        return self._mirrors[key]

    def wait(self) -> None:
        self._steps.synchronize()

    def free_bytes(self) -> int:
        self.wait()
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.place)[0]

    def capture(self, operations: Callable[[], None]) -> Callable[[], None]:
        # Not `torch.cuda.graph`, which first waits for the whole device, copies too, and empties the allocator.
        graph = torch.cuda.CUDAGraph()
        with _without_garbage_collection():
            graph.capture_begin(capture_error_mode="thread_local")  # other threads go on copying
            try:
                operations()
            except BaseException:
                with contextlib.suppress(RuntimeError):  # that the capture is spoiled would hide what spoiled it
                    graph.capture_end()
                raise
            graph.capture_end()
        return graph.replay

    def seconds(self, operations: Callable[[], object]) -> float:
        def repeated() -> None:
            for _ in range(TIMED_RUNS):
                operations()

        operations()
        replay = self.capture(repeated)
        (start, end) = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        replay()
        start.record()
        replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000 / TIMED_RUNS

    def staging(self, pages: int, page_bytes: int) -> NDArray[np.uint8]:
        """Pinned through cupy, to the byte: torch would round the size up to a power of two."""
        memory = super().staging(pages, page_bytes)
        runtime = self._runtime()
        try:
            runtime.hostRegister(memory.ctypes.data, memory.nbytes, 0)
        except runtime.CUDARuntimeError as error:
            raise ConfigError(
                f"cannot pin {memory.nbytes / 2**30:.1f} GiB of host memory ({first_line(error)}); "
                "lower kv_cache_config.host_cache_size"
            ) from None
        weakref.finalize(memory, runtime.hostUnregister, memory.ctypes.data).atexit = False
        return memory

    def move(self, sources: Sequence[Page], targets: Sequence[Page]) -> None:
        """A page is large enough to go by itself, so the copy engines gather and scatter, and no kernel competes."""
        runtime = self._runtime()
        stream = self._copies.cuda_stream
        for source, target in zip(sources, targets, strict=True):
            assert source.nbytes == target.nbytes
            runtime.memcpyAsync(_address(target), _address(source), source.nbytes, runtime.memcpyDefault, stream)
        runtime.streamSynchronize(stream)

    def _runtime(self) -> Any:
        try:
            from cupy.cuda import runtime
        except ImportError:
            raise ConfigError("moving KV blocks off a GPU needs cupy; install the extra `cuda`") from None
        runtime.setDevice(self.place.index)  # each thread has a current device of its own
        return runtime


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """The collector could free an old graph, which is not allowed during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@cache
def _streams(place: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    return torch.cuda.Stream(place), torch.cuda.Stream(place)


def _address(page: Page) -> int:
    return page.data_ptr() if isinstance(page, Tensor) else page.ctypes.data
