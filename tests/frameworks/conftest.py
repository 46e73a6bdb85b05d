"""Frameworks and clients come from an environment of their own in build/."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

HERE = Path(__file__).parent
NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_DATASETS_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
}


@pytest.fixture(scope="session")
def environment():
    home = HERE.parents[1] / "build/frameworks"
    with FileLock(home.with_suffix(".lock")):  # both of pytest's processes may come here
        if not home.exists():
            subprocess.check_call([sys.executable, "-m", "venv", home])
        subprocess.check_call([home / "bin/python", "-m", "pip", "install", "-q", "-r", HERE / "requirements.txt"])
    return home


@pytest.fixture(scope="session")
def run(environment, tmp_path_factory):
    def run(*command, folder=None, **variables):
        variables |= NO_TELEMETRY | {"PATH": f"{environment / 'bin'}{os.pathsep}{os.environ['PATH']}"}
        where = {"env": os.environ | variables, "cwd": folder or tmp_path_factory.mktemp("run")}
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        done = subprocess.run(list(map(str, command)), text=True, timeout=900, **streams, **where)
        assert done.returncode == 0, done.stdout
        return done.stdout

    return run
