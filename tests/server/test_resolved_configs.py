"""The worker that reads a config, and the answers that are kept on disk."""

import json
import signal
from unittest import mock

import pytest
from msgspec import structs

from actors_engine import ConfigError
from actors_engine.actors.workers import config_reader
from actors_engine.gpu.models.config.reading import read_config
from actors_engine.protocol.messages.config_reader import ModelConfigFile, ReadConfig
from actors_engine.server.checkpoint import resolved_configs
from actors_engine.server.checkpoint.resolved_configs import resolve_config
from support import tiny


def request(folder, **fields):
    keys = tiny.SHAPE | tiny.DEEPSEEK | {"model_type": "deepseek_v3"} | fields
    return ReadConfig(target=ModelConfigFile("tiny", str(folder), json.dumps(keys)), decoding_type="MTP")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def reads(monkeypatch):
    """The requests that would have started a worker."""
    requests = []
    monkeypatch.setattr(
        resolved_configs, "run_config_reader", lambda asked: requests.append(asked) or read_config(asked)
    )
    return requests


def test_a_config_is_read_once_wherever_it_lies(tmp_path, reads):
    assert resolve_config(request(tmp_path)) == resolve_config(request(tmp_path / "elsewhere"))
    assert len(reads) == 1


def test_it_is_read_again_after_any_change_that_matters(tmp_path, monkeypatch, reads):
    asked = request(tmp_path)
    trusting = structs.replace(asked, trust_remote_code=True)
    source = tmp_path / "package/gpu/models/family.py"
    source.parent.mkdir(parents=True)
    monkeypatch.setattr(resolved_configs, "PACKAGE", tmp_path / "package")
    resolve_config(trusting)
    for change in [
        lambda: source.write_text("our code"),
        lambda: (tmp_path / "modeling.py").write_text("the checkpoint's code"),
        lambda: monkeypatch.setattr("importlib.metadata.version", lambda _: "99.0"),
    ]:
        reads.clear()
        change()
        resolve_config(trusting)
        assert reads == [trusting]
    assert resolve_config(asked).drafter
    assert not resolve_config(structs.replace(asked, decoding_type=None)).drafter
    assert resolve_config(request(tmp_path, vocab_size=400)).vocab_size == 400


def test_a_damaged_answer_is_replaced(tmp_path, reads):
    model = resolve_config(request(tmp_path))
    (stored,) = (tmp_path / "cache/actors-engine/configs").iterdir()
    stored.write_bytes(stored.read_bytes()[:-9])
    assert [resolve_config(request(tmp_path)) for _ in range(2)] == [model, model]
    assert len(reads) == 2


def test_an_answer_is_kept_on_a_file_system_without_hard_links(tmp_path, monkeypatch, reads):
    monkeypatch.setattr("os.link", mock.Mock(side_effect=PermissionError))
    assert resolve_config(request(tmp_path)) == resolve_config(request(tmp_path))
    assert len(reads) == 1


def test_a_cache_that_cannot_be_written_stops_no_start(tmp_path, reads):
    (tmp_path / "cache").touch()
    assert resolve_config(request(tmp_path)).vocab_size == tiny.VOCAB


@pytest.mark.slow
def test_the_real_worker_answers_and_refuses(tmp_path):
    assert resolve_config(request(tmp_path)) == read_config(request(tmp_path))
    with pytest.raises(ConfigError, match="20 experts do not make 3 equal groups"):
        resolve_config(request(tmp_path, n_group=3))


@pytest.mark.parametrize(
    ("sent", "timeout", "complaint"),
    [(signal.SIGKILL, 600, "reads the config of tiny was killed by signal 9"), (signal.SIGSTOP, 0.01, "was not read")],
)
def test_a_worker_that_dies_or_hangs_is_reported_and_gone(tmp_path, monkeypatch, sent, timeout, complaint):
    def signalled(*arguments):
        workers.append(spawn(*arguments))
        workers[0].send_signal(sent)
        return workers[0]

    workers = []
    spawn = config_reader.spawn
    monkeypatch.setattr(config_reader, "spawn", signalled)
    monkeypatch.setattr(config_reader, "TIMEOUT", timeout)
    monkeypatch.setattr(config_reader, "EXIT_GRACE", timeout)
    with pytest.raises(ConfigError, match=complaint):
        resolve_config(request(tmp_path))
    assert workers[0].returncode == -signal.SIGKILL
