"""What every worker process needs."""

import ctypes
import gc
import os
import resource
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

import psutil

from .wire import ParentConnection

PR_SET_PDEATHSIG = 1


def connect_to_parent(incoming: Any) -> ParentConnection:
    descriptor, parent = map(int, sys.argv[1:])
    die_with_parent(parent)
    # A service manager signals all of a service's processes, and the parent needs us while it drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.set_threshold(100_000)  # at the default, a fifth of a start goes on looking through torch's modules for garbage
    return ParentConnection(descriptor, incoming)


def die_with_parent(parent: int) -> None:
    """An idle worker sees its connection end. On Linux, a busy or frozen one also dies with its parent."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(0)


def limit_memory(more: int) -> None:
    """To so many bytes beyond what the process has now. It leaves no core file if that kills it."""
    limit = psutil.Process().memory_info().vms + more
    ceiling = resource.getrlimit(resource.RLIMIT_AS)[1]
    resource.setrlimit(
        resource.RLIMIT_AS, (limit if ceiling == resource.RLIM_INFINITY else min(limit, ceiling), ceiling)
    )
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def or_die(function: Callable[..., None]) -> Callable[..., None]:
    """For a side thread. If it failed quietly, its answer would be awaited for ever; a new worker starts clean."""

    def guarded(*arguments: Any) -> None:
        try:
            function(*arguments)
        except Exception:
            traceback.print_exc()
            os._exit(1)

    return guarded


def start_thread(name: str, function: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=or_die(function), args=arguments, name=name, daemon=True).start()
