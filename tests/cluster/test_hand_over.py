"""A hand-over changes no token, with any feature, and moves no more than it must."""

import errno
import socket
import threading
from types import SimpleNamespace

import msgspec
import pytest
import trio
from msgspec import structs

from actors_engine import ConfigError, DisaggregatedParams, GuidedDecodingParams, RequestError, SamplingParams
from actors_engine.actors.workers import kv_transport
from actors_engine.protocol import messages as m
from actors_engine.protocol.config.engine import EngineConfig, parse_options
from actors_engine.protocol.marks import Mark
from actors_engine.protocol.messages.cluster import VERSION
from actors_engine.server.cluster.link import Link, ServerHello
from support.cluster import all_blocks_return, lender, routed
from support.local import PLAINEST, complete, local_runtime, random_prompt
from support.processes import eventually
from support.steering import repeating
from support.trained import words

pytestmark = pytest.mark.slow

GREEDY = SamplingParams(max_tokens=12, logprobs=1, ignore_eos=True)
STYLES = [
    GREEDY,
    SamplingParams(max_tokens=20, temperature=0.9, seed=1, n=3, logprobs=2, prompt_logprobs=1, frequency_penalty=0.4),
    SamplingParams(max_tokens=20, temperature=1.0, seed=2, stop=["e", "ri"]),
    SamplingParams(max_tokens=1),
]


async def alone(model, jobs, **cache):
    runtime = local_runtime(model, **PLAINEST | {"kv_cache_config": PLAINEST["kv_cache_config"] | cache})
    async with runtime.open():
        return [result.outputs for result in await complete(runtime, jobs)]


def received_blocks(runtime):
    return runtime.system.transfers.traffic.received_bytes / runtime.layout.page_bytes / runtime.layout.pages_per_block


async def hand_over(model, jobs, cache, **options):
    """Returns the generation server."""
    servers = [lender(model, kv_cache_config=cache | {"tokens_per_block": 8}, **options) for _ in range(2)]
    async with routed(servers[:1], servers[1:]) as router:
        results = await complete(router, jobs)
        await all_blocks_return(*servers)
    assert [result.outputs for result in results] == await alone(model, jobs, **cache)
    assert received_blocks(servers[1]) and not servers[1].system.marks[Mark.PULL_FAILED]
    return servers[1]


@pytest.mark.parametrize(
    ("name", "cache"),
    [
        ("llama", {}),
        ("llama", {"enable_block_reuse": False}),
        ("gemma3", {"dtype": "fp8"}),
        ("deepseek", {}),
        ("deepseek", {"dtype": "fp8", "enable_partial_reuse": False}),
    ],
)
async def test_every_kind_of_cache_is_handed_over(checkpoint, name, cache):
    jobs = [(random_prompt(45 + 19 * at), params) for at, params in enumerate(STYLES)]
    generation = await hand_over(checkpoint(name), jobs, cache)
    assert all(grant.end - grant.start <= 1 for step in generation.runner.steps for grant in step.grants)


@pytest.mark.parametrize("kind", ["MTP", "Eagle3", "NGram", "DraftTarget"])
async def test_drafters_and_grammars_go_on_after_a_hand_over(family, kind):
    guided = SamplingParams(max_tokens=30, guided_decoding=GuidedDecodingParams(regex="([a-z]+ ){4}"))
    jobs = [(words(8 + at, at), params) for at, params in enumerate([*STYLES, guided, repeating("a", 12)])]
    generation = await hand_over(family.folder, jobs, {}, speculative_config=family.options(kind))
    assert any(delta.accepted for done in generation.runner.reports for delta in done.deltas)


async def test_only_the_window_moves(checkpoint):
    generation = await hand_over(checkpoint("mistral-window"), [(random_prompt(400), GREEDY)], {})
    assert received_blocks(generation) == 40 / 8


async def test_only_missing_blocks_move(checkpoint):
    context, generation = (lender(checkpoint()) for _ in range(2))
    shared = random_prompt(320)
    async with routed([context], [generation]) as router:
        await complete(router, [(shared + random_prompt(32, 1), GREEDY)])
        assert received_blocks(generation) == 11
        await complete(router, [(shared + random_prompt(64, 2), GREEDY)])
        assert received_blocks(generation) == 11 + 2
        await complete(router, [(shared, GREEDY)], cache_salt="another tenant")
        assert received_blocks(generation) == 11 + 2 + 10


async def test_the_context_server_is_skipped_if_the_other_has_most_of_the_prompt(checkpoint):
    context, generation = (lender(checkpoint()) for _ in range(2))
    first, second = ((random_prompt(320) + random_prompt(20, seed), GREEDY) for seed in (1, 2))
    async with routed([context], [generation], generation_policy="kv_cache_aware") as router:
        await complete(router, [first])
        rows = context.runner.rows
        (result,) = await complete(router, [second])
    assert context.runner.rows == rows and result.cached_tokens >= 320
    assert [result.outputs] == await alone(checkpoint(), [second])


@pytest.mark.parametrize(("policy", "cached"), [("kv_cache_aware", [96] * 3), ("round_robin", [0] * 3)])
async def test_replicas_are_chosen_by_the_policy(checkpoint, policy, cached):
    replicas = [local_runtime(checkpoint(), num_threads=1) for _ in range(2)]
    async with routed([], replicas, generation_policy=policy) as router:
        jobs = [([*random_prompt(96, theme), turn], GREEDY) for turn in range(2) for theme in range(3)]
        results = [(await complete(router, [job]))[0] for job in jobs]
    assert [result.cached_tokens // 32 * 32 for result in results[3:]] == cached
    assert all(replica.runner.steps for replica in replicas)


async def test_load_balancing_avoids_a_busy_server(checkpoint):
    replicas = [local_runtime(checkpoint(), num_threads=1) for _ in range(2)]
    async with routed([], replicas, generation_policy="load_balancing") as router, trio.open_nursery() as nursery:
        nursery.start_soon(complete, router, [([1], SamplingParams(max_tokens=1000, ignore_eos=True))])
        await trio.lowlevel.checkpoint()
        for seed in range(3):
            await complete(router, [(random_prompt(9, seed), GREEDY)])
        nursery.cancel_scope.cancel()
    assert sorted(sum(len(step.joins) for step in replica.runner.steps) for replica in replicas) == [1, 3]


async def test_damaged_pages_mean_a_local_prefill(checkpoint, monkeypatch, caplog):
    fill = kv_transport._fill

    def flip_a_bit(peer, buffer):
        fill(peer, buffer)[0] ^= len(buffer) > 1000
        return buffer

    monkeypatch.setattr(kv_transport, "_fill", flip_a_bit)
    servers, jobs = [lender(checkpoint()) for _ in range(2)], [(random_prompt(100), GREEDY)]
    async with routed(servers[:1], servers[1:]) as router:
        (result,) = await complete(router, jobs)
        await all_blocks_return(*servers)
    assert [result.outputs] == await alone(checkpoint(), jobs)
    assert "arrived damaged" in caplog.text and servers[1].runner.rows > 100


@pytest.mark.parametrize(
    ("name", "options", "complaint"),
    [
        ("llama-biased-linear", {}, "weights"),
        ("llama", {"kv_cache_config": {"dtype": "fp8"}}, r"KV dtype \((fp8|auto), not"),
        ("llama", {"speculative_config": {"decoding_type": "NGram"}}, "drafter"),
        ("llama", {"kv_cache_config": {"tokens_per_block": 16}}, "tokens_per_block"),
        ("llama", {"cluster_secret": "another secret than theirs"}, "another secret"),
        ("llama", {"cache_transceiver_config": {}}, "no cache_transceiver_config"),
    ],
)
async def test_unlike_servers_are_refused_by_name(checkpoint, name, options, complaint):
    with pytest.raises(ConfigError, match=complaint):
        async with routed([lender(checkpoint(name), **options)], [lender(checkpoint())]):
            pass


async def test_another_protocol_version_is_refused(checkpoint, monkeypatch):

    async def send(link, message):
        await original(
            link, structs.replace(message, version=VERSION + 1) if isinstance(message, ServerHello) else message
        )

    original = Link.send
    monkeypatch.setattr(Link, "send", send)
    with pytest.raises(ConfigError, match=rf"protocol version \({VERSION + 1}, not {VERSION}\)"):
        async with routed([], [lender(checkpoint())]):
            pass


def test_transfers_beyond_loopback_need_a_secret(checkpoint, monkeypatch):
    monkeypatch.delenv("ACTORS_ENGINE_CLUSTER_SECRET")
    with pytest.raises(ConfigError, match="beyond loopback"):
        lender(checkpoint(), cache_transceiver_config={"backend": "DEFAULT", "host": "0.0.0.0"})


async def test_a_ticket_works_for_its_own_prompt_only(checkpoint):
    context, generation = (lender(checkpoint()) for _ in range(2))
    job = random_prompt(100), SamplingParams(max_tokens=12, temperature=1.0, seed=5, logprobs=1)
    async with context.open(), generation.open():
        (first,) = await complete(context, [job], disaggregated_params=DisaggregatedParams(request_type="context_only"))
        ticket = structs.replace(first.disaggregated_params, request_type="generation_only")
        assert ticket.first_gen_tokens == first.outputs[0].token_ids and sum(context.system.cache.pool.held)

        elsewhere = structs.replace(ticket, opaque_state=ticket.opaque_state.replace(b"127.0.0.1", b"127.0.0.2"))
        for jobs, handling in [
            ([job], {"disaggregated_params": elsewhere}),
            ([(random_prompt(100, 1), job[1])], {"disaggregated_params": ticket}),
            ([job], {"disaggregated_params": ticket, "cache_salt": "another tenant"}),
            ([job], {"disaggregated_params": DisaggregatedParams(request_type="generation_only")}),
        ]:
            with pytest.raises(RequestError, match="opaque_state was not made for this prompt"):
                await complete(generation, jobs, **handling)

        (result,) = await complete(generation, [job], disaggregated_params=ticket)
        await all_blocks_return(context, generation)
    assert [result.outputs] == await alone(checkpoint(), [job])
    assert result.cached_tokens == 99


async def test_a_lease_that_nobody_pulls_runs_out(checkpoint):
    context = lender(checkpoint(), cache_transceiver_config={"backend": "UCX", "kv_transfer_timeout_ms": 50})
    async with context.open():
        only = DisaggregatedParams(request_type="context_only")
        await complete(context, [(random_prompt(100), GREEDY)], disaggregated_params=only)
        await all_blocks_return(context)
    assert context.system.marks[Mark.TRANSFER_TIMED_OUT] == 1


class Pages:
    def __init__(self, byte):
        self.page = bytearray([byte]) * 4096

    def read_pages(self, pages):
        return (memoryview(self.page) for _ in pages)

    write_pages = read_pages


def test_only_a_peer_with_the_secret_gets_blocks():
    def start(secret, byte):
        config = parse_options(EngineConfig, {"model": "any", "cluster_secret": secret * 16})
        return kv_transport.KvTransport(pool := Pages(byte), config), pool

    words, blocks = [], (m.BlockPages(0, 0, (0,)),)
    (owner, _), (stranger, kept), (peer, filled) = start("a", 7), start("b", 0), start("a", 0)
    owner.begin(m.Lend(1, "lease", blocks), words.append)
    source = m.KvSource("127.0.0.1", owner.port, "lease", 1)
    with socket.create_connection(("127.0.0.1", owner.port)) as noise:
        noise.sendall(b"GET / HTTP/1.1\r\n" * 9)
        stranger.begin(m.Pull(1, "stranger", source, blocks), words.append)
        assert "another secret" in eventually(lambda: words)[0].failure and not any(kept.page)
        peer.begin(m.Pull(1, "peer", source, blocks), words.append)
        eventually(lambda: len(words) == 3)
    assert set(filled.page) == {7} and not any(word.failure for word in words[1:])


def test_a_cancellation_ends_a_pull_from_a_frozen_peer_at_once(monkeypatch):
    monkeypatch.setattr(kv_transport, "PEER_TIMEOUT", 1000)
    words = []
    puller = kv_transport.KvTransport(Pages(0), parse_options(EngineConfig, {"model": "any"}))
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        source = m.KvSource(*frozen.getsockname(), "lease", 1)
        puller.begin(m.Pull(1, "pull", source, (m.BlockPages(0, 0, (0,)),)), words.append)
        eventually(lambda: puller._moving)
        puller.cancel("pull")
        assert "closed" in eventually(lambda: words)[0].failure


def test_a_listener_that_is_out_of_descriptors_pauses_between_tries(monkeypatch):
    events, parked = [], threading.Event()

    def accept():
        if len(events) >= 6:
            parked.wait()
        events.append("try")
        raise OSError(errno.EMFILE, "Too many open files")

    listener = SimpleNamespace(accept=accept, getsockname=lambda: ("127.0.0.1", 1))
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: listener)
    monkeypatch.setattr(kv_transport, "time", SimpleNamespace(sleep=lambda _: events.append("pause")), raising=False)
    kv_transport.KvTransport(Pages(0), parse_options(EngineConfig, {"model": "any"}))
    eventually(lambda: len(events) >= 6)
    assert events == ["try", "pause"] * 3


@pytest.mark.parametrize("stages", [1, 2])
async def test_a_runner_that_holds_a_lease_answers_probes(checkpoint, stages):
    context = lender(checkpoint(), killable=True, pipeline_parallel_size=stages, stall_timeout=8)
    async with context.open():
        only = DisaggregatedParams(request_type="context_only")
        await complete(context, [(random_prompt(10), GREEDY)], disaggregated_params=only)
        while context.system.marks[Mark.RUNNER_PROBED] < 2 and not context.system.marks[Mark.RUNNER_STALLED]:
            await trio.sleep(0.05)
    assert not context.system.marks[Mark.RUNNER_STALLED]


async def test_what_the_choices_of_a_request_share_crosses_a_link_once(checkpoint, monkeypatch):
    async def send(link, message):
        sent.append(msgspec.msgpack.encode(message))
        await original(link, message)

    sent, original = [], Link.send
    monkeypatch.setattr(Link, "send", send)
    guided = GuidedDecodingParams(regex="(xyzzy)?[a-z]{9}")
    params = SamplingParams(max_tokens=3, n=20, temperature=1.0, seed=1, guided_decoding=guided)
    jobs = [(list(b"a long prompt"), params)]
    async with routed([], [lender(checkpoint())], generation_policy="kv_cache_aware") as router:
        (result,) = await complete(router, jobs)
    assert [sum(text in data for data in sent) for text in (b"a long prompt", b"xyzzy")] == [1, 1]
    assert [result.outputs] == await alone(checkpoint(), jobs)
