"""What every worker process does first."""

import ctypes
import os
import signal
import sys
from typing import Any

from .wire import Line

PR_SET_PDEATHSIG = 1


def connect_to_parent(incoming: Any) -> Line:
    descriptor, parent = map(int, sys.argv[1:])
    # The end of the line tells an idle worker that its parent is gone. On Linux, a busy or frozen one dies too.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(0)
    # A service manager signals all of a service's processes, and the parent needs us while it drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    return Line(descriptor, incoming)
