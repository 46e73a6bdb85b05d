"""The process behind `actors-engine check`. It reads the options and the `ModelInfo` from stdin."""

import os
import signal
import sys

import msgspec

from ...protocol.config.engine import EngineConfig
from ...protocol.errors import EngineError
from ...protocol.model_info import ModelInfo

CANNOT_CHECK = 1
FAILED = 3


def main() -> int:
    # Ctrl-C or a closed pipe ends it without a traceback, even while torch is being imported.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    config, model = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=tuple[EngineConfig, ModelInfo | None])

    import torch

    from .command import check_and_report

    try:
        return 0 if check_and_report(config, model) else FAILED
    except torch.OutOfMemoryError:
        print("error: the GPU has too little free memory for the check; stop what else runs on it", file=sys.stderr)
    except EngineError as error:
        print(f"error: {error}", file=sys.stderr)
    return CANNOT_CHECK


if __name__ == "__main__":
    # All output has been flushed. If Python shut down while a kernel thread freed a tensor, the process would abort.
    os._exit(main())
