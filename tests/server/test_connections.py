"""No client can use up the server's sockets, descriptors or threads, and nothing that waits does so for ever."""

import fcntl
import gzip
import json
import logging
import os
import socket
import time

import psutil
import pytest

from support.processes import Server, eventually

pytestmark = pytest.mark.slow

ASKED = json.dumps({"prompt": "a", "max_tokens": 1}).encode()


def head(length, more="", path="/v1/completions"):
    return f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: {length}\r\n{more}\r\n".encode()


def connect(server, data=b"", seconds=60):
    connection = socket.create_connection(("127.0.0.1", server.port), seconds)
    connection.sendall(data)
    return connection


def ask_and_close(server):
    with connect(server, head(len(ASKED)) + ASKED) as connection:
        answer = b""
        while not answer.endswith(b"}}}"):
            data = connection.recv(2**16)
            assert data, answer
            answer += data
    assert answer.startswith(b"HTTP/1.1 200")


def open_connections(server):
    sockets = psutil.Process(server.process.pid).net_connections("tcp")
    return sum(connection.status != psutil.CONN_LISTEN for connection in sockets)


def test_a_connection_that_its_client_closes_leaves_no_socket(plain):
    before = open_connections(plain)
    for _ in range(20):
        ask_and_close(plain)
    connect(plain).close()
    connect(plain, head(100) + b"{").close()
    eventually(lambda: open_connections(plain) <= before, 20)


@pytest.mark.parametrize("count", [300, 10_000])
@pytest.mark.soak
def test_few_descriptors_are_enough_for_idle_and_short_connections_and_a_new_runner(checkpoint, count):
    with Server(checkpoint(), descriptors=256) as server:
        server.http.close()
        idle = [connect(server) for _ in range(300)]
        eventually(lambda: open_connections(server) >= 192)
        for number in range(count):
            if number == count // 2:
                server.runner.kill()
            ask_and_close(server)
        for connection in idle:
            connection.close()
        eventually(lambda: not open_connections(server), 20)
        assert "a new runner has taken over" in server.log


def test_a_log_that_nobody_reads_holds_up_neither_requests_nor_the_exit(checkpoint):
    unread, log = os.pipe()
    fcntl.fcntl(log, fcntl.F_SETPIPE_SZ, 4096)
    with Server(checkpoint(), stderr=log) as server:
        for _ in range(100):
            assert server.http.get("/" + "a" * 200, timeout=20).status_code == 404
        assert server.complete(prompt="a", max_tokens=1).is_success
        server.process.terminate()
        assert server.process.wait(30) == 0
    assert 3000 < len(os.read(unread, 2**16)) <= 4096


def test_a_full_log_drops_lines_and_says_how_many(monkeypatch):
    from actors_engine.server.cli import log_queue

    monkeypatch.setattr(log_queue, "MAX_LINES", 10)
    reading, writing = os.pipe()
    fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, 4096)
    handler = log_queue.QueuedLog(writing)
    for _ in range(100):
        handler.handle(logging.makeLogRecord({"msg": "a" * 999}))
    count = 0
    with open(reading) as lines:
        while (line := next(lines)).startswith("a"):
            handler.handle(logging.makeLogRecord({"msg": "a"}))
            count += len(line) == 1000
    assert 10 <= count <= 15
    assert int(line.removesuffix(" lines were dropped, because the log was not read\n")) > 0


def test_a_body_that_is_too_large_is_refused_before_it_is_sent(plain):
    for more in ("Expect: 100-continue\r\n", ""):
        with connect(plain, head(10**9, more), seconds=20) as connection:
            assert connection.recv(2**16).startswith(b"HTTP/1.1 413")


def test_a_client_may_leave_while_its_refusal_is_written(plain):
    before = open_connections(plain)
    for _ in range(10):
        for connection in [connect(plain, head(10**9) + b"{") for _ in range(20)]:
            with connection:
                connection.recv(2**16)
    eventually(lambda: open_connections(plain) <= before, 20)
    assert plain.complete(prompt="a", max_tokens=1, request_id="after the refusals").is_success
    eventually(lambda: "after the refusals" in plain.log)
    assert "Traceback" not in plain.log


def test_any_other_is_invited(plain):
    with connect(plain, head(len(ASKED), "Expect: 100-continue\r\n")) as connection:
        assert connection.recv(2**16).startswith(b"HTTP/1.1 100")
        connection.sendall(ASKED)
        assert connection.recv(2**16).startswith(b"HTTP/1.1 200")


def test_a_chunked_body_has_the_same_limit(plain):
    assert plain.http.post("/v1/completions", content=iter([ASKED[:5], ASKED[5:]])).is_success
    assert plain.http.post("/v1/completions", content=iter([b" " * 2**20] * 33)).status_code == 413


def test_a_compressed_body_is_named_as_such(plain):
    refusal = plain.http.post("/v1/completions", content=gzip.compress(ASKED), headers={"Content-Encoding": "gzip"})
    assert refusal.status_code == 415 and "Content-Encoding gzip" in refusal.text


@pytest.mark.soak
def test_half_a_body_is_given_up_after_half_a_minute(plain):
    with connect(plain, head(len(ASKED)) + ASKED[:5], seconds=45) as connection:
        assert connection.recv(2**16).startswith(b"HTTP/1.1 408")


def test_latencies_count_from_a_requests_arrival(plain):
    def seconds():
        return plain.metric("time_to_first_token_seconds_sum")

    before = seconds()
    with connect(plain, head(len(ASKED), "Expect: 100-continue\r\n")) as connection:
        connection.recv(2**16)  # so it has arrived
        time.sleep(0.5)
        connection.sendall(ASKED)
        assert eventually(lambda: seconds() - before) >= 0.5


def test_a_character_set_is_no_compression(plain):
    assert plain.http.post("/v1/completions", content=ASKED, headers={"Content-Encoding": "utf-8"}).is_success


def test_a_reply_may_spell_an_invitation(plain):
    text = "HTTP/1.1 100 Continue " + "a" * 300_000
    tokens = plain.http.post("/tokenize", json={"prompt": text}).json()["tokens"]
    assert plain.http.post("/detokenize", json={"tokens": tokens}, timeout=20).json() == {"prompt": text}


@pytest.mark.parametrize(("messages", "values"), [(1000, 1), (1, 20_000)])
def test_a_template_stops_when_its_client_leaves(plain, messages, values):
    def is_busy():
        before = sum(front.cpu_times()[:2])
        time.sleep(0.3)
        return sum(front.cpu_times()[:2]) - before > 0.025

    front = psutil.Process(plain.process.pid)
    cubic = "{% for m in messages + values %}" * 3 + "{% set role = m.role %}" + "{% endfor %}" * 3
    template = {"chat_template": cubic, "chat_template_kwargs": {"values": [0] * values}}
    body = json.dumps({"messages": [{"role": "user", "content": ""}] * messages} | template).encode()
    connections = [connect(plain, head(len(body), path="/v1/chat/completions") + body) for _ in range(6)]
    eventually(is_busy)
    for connection in connections:
        connection.close()
    eventually(lambda: not is_busy(), 20)
    ask_and_close(plain)
