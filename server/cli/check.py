"""`actors-engine check`. The kernels need torch, so they are checked in another process, which prints the report."""

import os
import signal
import subprocess
import sys
from typing import Any

import click
import msgspec

from ...protocol.errors import EngineError
from .options import Command, engine_flags, ignored_span_flag, read_options

CHECKER = "actors_engine.gpu.check"
NO_MODEL = "none"  # a placeholder, because the options require a model


@click.command(cls=Command)
@click.argument("model", required=False)
@ignored_span_flag
@engine_flags
def check(model: str | None, **flags: Any) -> int:
    """Check and time the kernels on this device.

    \b
    Example:
      actors-engine check HuggingFaceTB/SmolLM2-135M-Instruct

    Each kernel is compared with a reference written in plain torch, and tested for giving the same bits in any batch.
    The report is Markdown, which you can paste into a bug report.

    MODEL is a name on the Hugging Face hub, a folder, or a GGUF file. Only its config is read, for its shapes, dtype
    and quantisation. Without MODEL, default shapes are checked in every weight format.
    """
    config, _ = read_options(NO_MODEL if model is None else model, flags)

    from ...actors.workers.process import describe_exit
    from ..checkpoint.reading import read_config_only

    info = None if model is None else read_config_only(config)
    status = subprocess.run(
        [sys.executable, "-P", "-m", CHECKER],
        input=msgspec.msgpack.encode((config, info)),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
    ).returncode
    if status == -signal.SIGPIPE:  # whoever read the report has had enough
        return 1
    if status < 0:
        raise EngineError(f"the check {describe_exit(status)}")
    return status
