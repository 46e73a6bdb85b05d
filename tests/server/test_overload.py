"""What happens at each limit on connections, uploads, threads and replies. The tests lower them to get there."""

import threading
from functools import partial

import pytest
import trio
import trio.testing

from actors_engine.actors import clients
from actors_engine.protocol.messages import Delta
from actors_engine.server.api import reply
from actors_engine.server.api.routes import READERS
from actors_engine.server.engine.cancellation import check_cancelled
from actors_engine.server.http import parser_threads, uploads
from support.in_process import raw_request, request_head, served

SHORT = {"prompt": "a", "max_tokens": 1}
SCORED = {"prompt": "a", "max_tokens": 50, "ignore_eos": True, "logprobs": 20}


async def until(condition):
    with trio.fail_after(60):
        while not await condition():
            await trio.sleep(0.01)


async def health(server):
    return (await server.http.get("/health")).status_code


async def is_unhealthy(server):
    return await health(server) == 503


@pytest.mark.parametrize("limit", ["SILENCE_SECONDS", "UPLOAD_SECONDS"])
async def test_half_a_body_is_timed_out(checkpoint, monkeypatch, limit):
    monkeypatch.setattr(uploads, limit, 0.1)
    async with served(checkpoint()) as server, await server.connect(request_head(100) + b"{") as stream:
        assert b"".join([data async for data in stream]).startswith(b"HTTP/1.1 408")


async def test_large_bodies_share_a_limit_from_which_small_ones_are_free_and_slow_ones_are_dropped(
    checkpoint, monkeypatch
):
    async def ask(padding):
        return (await server.http.post("/v1/completions", json=SHORT | {"user": "a" * padding})).status_code

    monkeypatch.setattr(uploads, "MAX_BODY_BYTES", 2**20 + 1)
    monkeypatch.setattr(uploads, "MAX_HELD_BYTES", 2**21 - uploads.FREE_BYTES * 2)
    monkeypatch.setattr(uploads, "SLOW_SECONDS", 1000)
    async with served(checkpoint()) as server:
        stalled = [await server.connect(request_head(2**20 + 1) + b" " * 2**20) for _ in range(2)]
        await trio.testing.wait_all_tasks_blocked(0.2)
        assert [await health(server), await ask(2**18), await ask(2**15)] == [503, 429, 200]
        monkeypatch.setattr(uploads, "SLOW_SECONDS", 0.1)
        assert [await health(server), await ask(2**18)] == [200, 200]
        assert (await stalled[0].receive_some()).startswith(b"HTTP/1.1 429")


async def test_a_connection_that_has_only_announced_http_2_is_idle(checkpoint, monkeypatch):
    monkeypatch.setattr("hypercorn.Config.keep_alive_timeout", 0.2)
    preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0"
    async with served(checkpoint()) as server, await server.connect(preface) as stream:
        with trio.fail_after(30):
            assert b"".join([data async for data in stream])[3] == 4  # its own settings, and then the end


async def test_health_fails_and_clients_wait_while_all_connections_are_busy(checkpoint):
    async with served(checkpoint(), most_connections=2) as server:
        first = await server.connect(request_head(100))
        await until(partial(is_unhealthy, server))
        second = await server.connect(request_head(100, "Expect: 100-continue\r\n"))
        await second.receive_some()
        async with await server.connect(raw_request(**SHORT)) as third, second:
            with trio.move_on_after(0.2):
                pytest.fail(await third.receive_some())
            await first.aclose()
            assert (await third.receive_some()).startswith(b"HTTP/1.1 200")
        assert await health(server) == 200


async def test_health_fails_while_the_queue_is_full(checkpoint):
    async with served(checkpoint(), max_batch_size=1, max_queue_size=1) as server:
        streams = server.service.runtime.system.clients.streams
        streams.update({-1: clients.Stream([-1], print), -2: clients.Stream([-2], print)})
        assert await health(server) == 503
        del streams[-1]
        assert await health(server) == 200


async def test_the_threads_and_their_backlog_are_bounded_and_health_says_so(checkpoint, monkeypatch):
    def endless(_service, data):
        begun.append(threading.get_ident())
        while b"endless" in data:
            check_cancelled()
            threading.Event().wait(0.01)
        return original(_service, data)

    async def is_refused():
        connections.append(await server.connect(raw_request(prompt="endless")))
        with trio.move_on_after(0.05):
            return b"429" in await connections[-1].receive_some()

    begun, connections, original = [], [], READERS["/v1/completions"]
    monkeypatch.setitem(READERS, "/v1/completions", endless)
    monkeypatch.setattr(parser_threads, "MAX_WAITING", 3)
    monkeypatch.setattr(parser_threads, "HEALTH_TIMEOUT", 0.2)
    async with served(checkpoint()) as server:
        await until(is_refused)
        assert await health(server) == 503
        assert len(begun) == parser_threads.ORDINARY_THREADS
        assert (await server.http.post("/v1/completions", json=SHORT | {"user": "a" * 2**21})).is_success
        for connection in connections:
            await connection.aclose()
        monkeypatch.setattr(parser_threads, "HEALTH_TIMEOUT", 60)
        assert await health(server) == 200


async def test_reading_a_request_has_a_limit_of_cpu_time(checkpoint, monkeypatch):
    monkeypatch.setattr(parser_threads, "MAX_CPU_SECONDS", 0.05)
    cubic = "{% for m in messages %}" * 3 + "{% set role = m.role %}" + "{% endfor %}" * 3
    async with served(checkpoint(), chat_template=cubic) as server:
        refusal = await server.http.post("/tokenize", json={"messages": [{"role": "user", "content": ""}] * 1000})
    assert refusal.status_code == 400 and "more than 0.05 s of CPU time" in refusal.text


async def test_a_reply_has_a_limit_to_which_streamed_logprobs_do_not_count(checkpoint, monkeypatch):
    monkeypatch.setattr(reply, "MAX_REPLY_BYTES", 10_000)
    async with served(checkpoint()) as server:
        refusal = await server.http.post("/v1/completions", json=SCORED)
        streamed = await server.http.post("/v1/completions", json=SCORED | {"stream": True})
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (400, "reply_too_large")
    assert len(streamed.content) > 10_000 and '"finish_reason":"length"' in streamed.text


async def test_a_reader_that_falls_too_far_behind_gets_an_error(checkpoint, monkeypatch):
    async def has_ended():
        return not server.service.runtime.system.clients.streams

    monkeypatch.setattr(reply, "MAX_UNREAD_VALUES", 100)
    async with served(checkpoint()) as server:
        body = b'{"prompt": "a", "max_tokens": 900, "ignore_eos": true, "stream": true}'
        answer = READERS["/v1/completions"](server.service, body)
        await answer.start("id")
        await until(has_ended)
        frames = b"".join([data async for data in answer.frames(60)])
    assert b"the client reads too slowly" in frames
    assert server.service.runtime.system.clients.totals.generated < 900


async def test_a_reader_catches_up_in_bounded_turns_that_reach_every_choice(monkeypatch):
    monkeypatch.setattr(clients, "MAX_DELTAS_AT_ONCE", 4)
    stream = clients.Stream([0, 1], print)
    for token in range(6):
        stream.put(Delta(0, (token,)))
    stream.put(Delta(1, (9,)))
    stream.wake()
    assert await anext(stream) == [(0, Delta(0, (0, 1, 2, 3)))]
    assert await anext(stream) == [(1, Delta(1, (9,))), (0, Delta(0, (4, 5)))]
