import os
import resource
import signal

import pytest
from hypothesis import HealthCheck, settings

# Triton reads this on import. It also keeps `device: auto` on the CPU, on a machine that has a GPU.
os.environ.setdefault("TRITON_INTERPRET", "1")

from support import images, tiny
from support.configs import read_configs_in_this_process
from support.trained import Family
from support.trained_qwen import QwenFamily

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# A shell's background jobs ignore Ctrl-C, and the commands that the tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Ranks that run as threads leave their sockets open, and some tests hold a thousand connections.
_, MAX_OPEN_FILES = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (MAX_OPEN_FILES, MAX_OPEN_FILES))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint(name) is the folder of that tiny model, made on first use."""
    root = tmp_path_factory.mktemp("models")

    def folder(name="llama"):
        if not (root / name).exists():
            tiny.save(name, root / name)
        return root / name

    return folder


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """vision_model(model_type) is the folder of a tiny model that reads images, made on first use."""
    root = tmp_path_factory.mktemp("vision")
    return lambda name: root / name if (root / name).exists() else images.save(name, root / name)


@pytest.fixture(scope="module")
def no_image_worker():
    with images.decode_in_this_process():
        yield


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """A tiny DeepSeek with trained drafters."""
    return Family(tmp_path_factory.mktemp("family"))


@pytest.fixture(scope="session")
def recurrent_family(tmp_path_factory):
    """A tiny Qwen3.5 with trained drafters."""
    return QwenFamily(tmp_path_factory.mktemp("recurrent_family"))


@pytest.fixture(scope="session", autouse=True)
def cluster_secret():
    """So that no test writes one into the user's home."""
    os.environ["ACTORS_ENGINE_CLUSTER_SECRET"] = "known to all the tests"


@pytest.fixture(scope="session", autouse=True)
def no_check_at_a_first_start():
    """On a card, each tiny model would go through it, and leave a record in the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        if os.environ["TRITON_INTERPRET"] != "1":
            patch.setattr("actors_engine.gpu.loading.check_at_first_start", lambda *_: None)
        yield


@pytest.fixture(scope="session", autouse=True)
def no_config_reader_process():
    with pytest.MonkeyPatch.context() as patch:
        read_configs_in_this_process(patch)
        yield
