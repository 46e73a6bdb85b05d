"""Ranks as real processes: a user's own command line, deaths and freezes, and a Ray cluster."""

import contextlib
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import trio

from actors_engine.actors.workers.ranks.ray_cluster import accept_with_proof, connect_with_proof
from support import SMOLLM
from support.processes import COMMAND, Server, eventually, free_port, is_gone, workers_of
from support.thousand_chats import CLIENTS, after_a_thousand_chats

ASKED = {"ignore_eos": True, "logprobs": 1, "temperature": 0.7, "seed": 1}
ATTENTION_DP = "--tp_size 2 --ep_size 2 --enable_attention_dp true"


@pytest.mark.soak
@pytest.mark.parametrize("ranks", [2, 8])
def test_a_thousand_chats_finish_on_a_divided_nvfp4_deepseek(r1, tmp_path, ranks):
    def length(index):
        return 32 if index < CLIENTS else 1 + index % 8

    sample, flags = Path(__file__).parents[1] / "samples/mtp-0.20.yaml", f"--tp_size {ranks} --ep_size {ranks}"
    with after_a_thousand_chats(r1[0], sample, flags, tmp_path / "trace.json", length, timeout=300) as server:
        assert len(list(workers_of("runner", server.process.pid))) == ranks


@pytest.mark.soak
@pytest.mark.parametrize("ranks", [2, 8])
def test_a_thousand_chats_finish_with_attention_dp(r1, tmp_path, ranks):
    def length(index):
        return 16 if index < CLIENTS * ranks else 1 + index % 4

    text = (Path(__file__).parents[1] / "samples/mtp-0.20.yaml").read_text()
    (sample := tmp_path / "options.yaml").write_text(text.replace("attention_dp: false", "attention_dp: true"))
    flags = f"--tp_size {ranks} --ep_size {ranks}"
    with after_a_thousand_chats(r1[0], sample, flags, tmp_path / "trace.json", length, 300, ranks) as server:
        assert len(list(workers_of("runner", server.process.pid))) == ranks


def streamed(server, max_tokens, harm=None):
    heard = []
    for event in server.events(prompt="Once upon a time", max_tokens=max_tokens, **ASKED):
        heard += event["choices"][0]["logprobs"]["token_logprobs"]
        if harm and len(heard) >= 3:
            harm = harm()
    return heard


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "blow"),
    [
        pytest.param("--tp_size 2", signal.SIGKILL, marks=pytest.mark.soak),
        pytest.param("--tp_size 2", signal.SIGSTOP, marks=pytest.mark.soak),
        ("--tp_size 2 --pp_size 2 --decoding_type NGram", signal.SIGKILL),
        pytest.param("--pp_size 2", signal.SIGSTOP, marks=pytest.mark.soak),
        pytest.param(ATTENTION_DP, signal.SIGKILL, marks=pytest.mark.soak),
        pytest.param(ATTENTION_DP, signal.SIGSTOP, marks=pytest.mark.soak),
    ],
)
def test_the_loss_of_one_rank_changes_no_output(checkpoint, layout, blow):
    model = checkpoint("mixtral-even" if layout == ATTENTION_DP else "llama-even")
    with Server(model, *layout.split(), "--stall_timeout", 3) as server:
        expected, ranks = streamed(server, 200), list(workers_of("runner", server.process.pid))
        assert streamed(server, 200, lambda: ranks[0].send_signal(blow)) == expected
        assert server.metric("runner_restarts") == 1 and all(map(is_gone, ranks))
        assert ("was killed by signal 9" if blow == signal.SIGKILL else "no progress for 3 s") in server.log
        assert "Traceback" not in server.log
        ranks = list(workers_of("runner", server.process.pid))
    eventually(lambda: all(map(is_gone, ranks)))


async def test_a_rank_on_another_host_must_know_the_secret():
    def call():
        with socket.create_connection(address):  # one that says nothing holds nobody up
            with pytest.raises(ConnectionError):
                connect_with_proof(*address, "a guess")
            with connect_with_proof(*address, "the secret") as line:
                line.sendall(b"known")

    (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    address = listener.socket.getsockname()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(trio.to_thread.run_sync, call)
        async with await accept_with_proof(listener, "the secret") as stream:
            assert await stream.receive_some() == b"known"


@pytest.fixture
def ray_nodes(monkeypatch):
    """Two, each with a loopback address of its own, and with room for two ranks."""
    head = f"127.0.0.2:{free_port()}"
    settings = {"ADDRESS": head, "AUTH_MODE": "token", "AUTH_TOKEN": secrets.token_hex(32), "USAGE_STATS_ENABLED": "0"}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:  # its sockets need short paths
        for name, value in (settings | {"TMPDIR": folder}).items():
            monkeypatch.setenv(f"RAY_{name}", value)

        def start(address, *flags):
            command = [Path(sys.executable).with_name("ray"), "start", "--block", "--node-ip-address", address, *flags]
            command += ["--num-cpus", "2", "--object-store-memory", str(2**27)]
            node = subprocess.Popen(
                command, stdout=subprocess.PIPE, text=True, env=os.environ | {"PYTHONUNBUFFERED": "1"}
            )
            stack.callback(end, node)
            assert any("Ray runtime started" in line for line in node.stdout)
            return node

        def end(node):
            for process in [*psutil.Process(node.pid).children(recursive=True), node]:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            node.wait()

        first = start("127.0.0.2", "--head", "--port", head.partition(":")[2], "--include-dashboard", "false")
        yield first, start("127.0.0.3", "--address", head)


@pytest.mark.soak
def test_a_ray_cluster_of_two_nodes_serves_a_model(ray_nodes):
    def ranks():
        return [list(workers_of("runner", node.pid, recursive=True)) for node in ray_nodes]

    with Server(SMOLLM, "--tp_size", 3) as local:
        expected = streamed(local, 12)
    with Server(SMOLLM, "--tp_size", 3, "--orchestrator_type", "ray") as server:
        assert sorted(map(len, ranks())) == [1, 2]
        assert streamed(server, 12) == expected
        assert streamed(server, 12, ranks()[1][0].kill) == expected
        assert streamed(server, 12, ranks()[0][0].parent().kill) == expected  # Ray's own worker
        assert server.metric("runner_restarts") == 2
        server.process.terminate()
        assert server.process.wait() == 0 and "*** SIGTERM" not in server.log
    eventually(lambda: not any(ranks()))

    command = [COMMAND, "run", SMOLLM, "Hi", "--pp_size", "5", "--orchestrator_type", "ray"]
    assert (
        "5 ranks need 5 CPUs, but the Ray cluster has 4"
        in subprocess.run(command, capture_output=True, text=True).stderr
    )
