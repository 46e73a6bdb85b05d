"""The second peer: OpenVINO GenAI's continuous batching, called directly, so without the cost of HTTP.

It gets an environment of its own, because its exporter needs an older transformers.
"""

import contextlib
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from llama_cpp import HOME
from load import Workload

ENVIRONMENT = HOME / "openvino"
PYTHON = ENVIRONMENT / "bin/python"


def prepare(model: str, weight_format: str) -> Path:
    def run(*words: object) -> None:
        subprocess.run(list(map(str, words)), check=True, stdout=subprocess.DEVNULL)

    if not (ENVIRONMENT / "installed").exists():
        run(sys.executable, "-m", "venv", ENVIRONMENT)
        run(PYTHON, "-m", "pip", "install", "torch==2.13.0", "openvino-genai", "optimum-intel")
        run(PYTHON, "-m", "pip", "uninstall", "--yes", "torchvision", "openvino-telemetry")
        (ENVIRONMENT / "installed").touch()
    if not (folder := HOME / f"{Path(model).name}.{weight_format}.openvino").exists():
        export = "export", "openvino", "--weight-format", weight_format, "--task", "text-generation-with-past"
        run(ENVIRONMENT / "bin/optimum-cli", *export, "--model", model, folder.with_suffix(".part"))
        folder.with_suffix(".part").rename(folder)
    return folder


@contextlib.contextmanager
def running(model: str, weight_format: str) -> Iterator[Callable[[Workload], float]]:
    def seconds_for(work: Workload) -> float:
        assert worker.stdin and worker.stdout
        print(json.dumps(work._asdict()), file=worker.stdin, flush=True)
        return float(worker.stdout.readline())

    script = Path(__file__).with_name("openvino_worker.py")
    command: list[str | Path] = [PYTHON, "-P", script, prepare(model, weight_format)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:
        yield seconds_for
