"""The router and its servers as users start them."""

import itertools
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import openai
import pytest

from support import SMOLLM
from support.local import random_prompt
from support.processes import Router, Server, eventually, free_port, side_by_side

SAMPLED = {"temperature": 0.8, "seed": 3, "logprobs": 1, "ignore_eos": True}


def said(server, prompt, **fields):
    response = server.complete(prompt=prompt, **SAMPLED | fields)
    assert response.status_code == 200, response.text
    return response.json()["choices"]


def holds_no_blocks(server):
    return eventually(lambda: not server.metric("kv_cache_utilization"))


@pytest.mark.soak
def test_prompts_that_share_little_are_handed_over_with_partial_reuse(tmp_path):
    options = tmp_path / "options.yaml"
    options.write_text(
        "cache_transceiver_config:\n  backend: UCX\nkv_cache_config:\n  enable_partial_reuse: true\n  max_tokens: 640\n"
    )
    flags = "--extra_llm_api_options", options, "--num_threads", 1, "--server_role"
    context, generation = Server(SMOLLM, *flags, "CONTEXT"), Server(SMOLLM, *flags, "GENERATION")
    router = Router(tmp_path / "router.yaml", [context], [generation])
    prompts = [random_prompt(99)[:shared] + random_prompt(37, shared) for shared in (0, 1, 3, 5, 5, 33)]
    with side_by_side(context, generation, router), ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(lambda prompt: said(router, prompt, max_tokens=4), prompts))
        assert router.metric("router_handed_over") == len(prompts) and "HTTP 500" not in router.log
        assert context.metric("kv_transfer_sent_bytes") == generation.metric("kv_transfer_received_bytes") > 0
        assert generation.http.get("/metrics").json()[0]["kvCacheStats"]["cacheHitRate"] > 0.97  # all but a token

        for seed in range(4):  # clients that leave at once, or with the first token
            body = {"prompt": random_prompt(20, seed), "max_tokens": 500, "ignore_eos": True}
            next(router.events(**body)) if seed % 2 else router.raw_request(body).close()
        assert holds_no_blocks(context) and holds_no_blocks(generation)
        alone = pool.map(lambda prompt: said(context, prompt, max_tokens=4, cache_salt=str(prompt)[-60:]), prompts)
        assert replies == list(alone)


@pytest.fixture(scope="module")
def cluster(checkpoint, tmp_path_factory):
    """A prompt's blocks are far more than a socket's buffers hold."""
    model, kv_port = checkpoint("llama-wide"), free_port()
    flags = "--num_threads", 1, "--kv_cache_max_tokens", 4096, "--server_role"
    context = Server(model, *flags, "CONTEXT", "--set", f"cache_transceiver_config.port={kv_port}")
    context.kv_port, generators = kv_port, [Server(model, *flags, "GENERATION") for _ in range(2)]
    router = Router(tmp_path_factory.mktemp("router") / "router.yaml", [context], generators)
    with side_by_side(context, *generators, router):
        yield router, context, generators


@pytest.mark.slow
def test_every_api_works_through_the_router(cluster):
    router, context, _ = cluster
    chat, fixed = [{"role": "user", "content": "Hello"}], {"model": "any", "extra_body": {"temperature": 0}}
    tool = {"name": "pick", "parameters": {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}}
    tools = {"tools": [{"type": "function", "function": tool | {"strict": True}}], "tool_choice": "required"}

    def answers(server):
        oai = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        claude = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, timeout=120)
        called = oai.chat.completions.create(messages=chat, max_tokens=60, parallel_tool_calls=False, **tools, **fixed)
        with pytest.raises(openai.BadRequestError) as refusal:
            oai.completions.create(model="any", prompt="a", extra_body={"guided_regex": "(?<=a"})
        return [
            oai.models.list().data[0].id,
            oai.chat.completions.create(messages=chat, max_tokens=9, logprobs=True, n=2, **fixed).choices,
            oai.completions.create(prompt=["ab", "cd"], echo=True, logprobs=1, max_tokens=0, **fixed).choices,
            oai.responses.create(input="Hello", max_output_tokens=16, **fixed).output_text,
            claude.messages.create(messages=chat, max_tokens=9, **fixed).content,
            called.choices[0].message.tool_calls[0].function,
            refusal.value.body,
            server.http.post("/tokenize", json={"prompt": "Hello"}).json(),
            server.http.get("/health_generate").status_code,
        ]

    assert answers(router) == answers(context)


@pytest.mark.slow
def test_a_ticket_passes_through_http(cluster):
    _, context, (generation, _) = cluster
    prompt, only = random_prompt(70), {"request_type": "context_only"}
    ticket = said(context, prompt, disaggregated_params=only)[0]["disaggregated_params"]
    before = generation.metric("kv_transfer_received_bytes")
    reply = said(generation, prompt, disaggregated_params=ticket | {"request_type": "generation_only"})
    assert generation.metric("kv_transfer_received_bytes") > before and reply == said(context, prompt)


def unread(port):
    """Bytes in the kernel's queues of the connections with this port: at its own end, and at the other."""
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    ends = ([row for row in rows if row[end].endswith(f":{port:04X}") and row[3] == "01"] for end in (1, 2))
    return [[int(row[4].partition(":")[2], 16) for row in table] for table in ends]


def halt_in_mid_transfer(context, generators):
    """The two runners take turns, a word each, until pages are on their way. Returns the server that pulls."""
    puller = eventually(lambda: next((member for member in generators if member.metric("num_requests_waiting")), None))
    for runner, has_spoken in (
        (puller.runner, lambda _, at_puller: at_puller),
        (context.runner, lambda _, at_puller: any(at_puller)),
        (puller.runner, lambda at_lender, _: any(at_lender)),
        (context.runner, lambda _, at_puller: max(at_puller) > 10000),
    ):
        context.runner.suspend()
        runner.resume()
        eventually(lambda: has_spoken(*unread(context.kv_port)))  # noqa: B023
        runner.suspend()
    return puller


@pytest.mark.soak
def test_killing_either_kind_of_server_changes_no_output(cluster):
    router, context, generators = cluster
    seeds = itertools.count()

    def survives(interfere, length=60):
        """`interfere` runs once the context server's token is there, while the generation servers are halted."""
        prompt, up = (
            random_prompt(length, next(seeds)),
            [member for member in generators if member.process.poll() is None],
        )
        for member in up if interfere else ():
            member.runner.suspend()
        events = router.events(prompt=prompt, max_tokens=100, **SAMPLED)
        seen = [next(events)]
        if interfere:
            interfere(lambda: seen.extend(itertools.islice(events, 2)), up)
        resume(up)
        scores = [score for event in [*seen, *events] for score in event["choices"][0]["logprobs"]["token_logprobs"]]
        witness = next(member for member in generators if member.process.poll() is None)
        assert scores == said(witness, prompt, max_tokens=100, cache_salt="alone")[0]["logprobs"]["token_logprobs"]

    def resume(servers):
        for member in servers:
            if member.process.poll() is None:
                member.runner.resume()

    def kill(server):
        server.process.kill()
        server.process.wait()

    def bring_back():
        for member in (context, *generators):
            if member.process.poll() is not None:
                member.restart()
        eventually(lambda: router.metric("router_servers_up") == 3)

    def generation_after(read_on, up):
        busy = eventually(lambda: next((member for member in up if member.metric("num_requests_waiting")), None))
        resume(up)
        read_on()
        kill(busy)

    survives(generation_after)
    assert router.metric("router_resumed") == 1
    survives(None)  # with that one dead from the start
    bring_back()

    survives(lambda _, up: kill(halt_in_mid_transfer(context, up)), 900)
    assert router.metric("router_resumed") == 2 and holds_no_blocks(context)

    survives(lambda _, up: (halt_in_mid_transfer(context, up), kill(context)), 900)
    assert sum(member.metric("kv_transfer_failures") for member in generators if member.process.poll() is None) == 1
    survives(None)  # with no context server at all
    bring_back()

    survives(lambda read_on, up: (resume(up), read_on(), context.metric("kv_transfer_sent_bytes") and kill(context)))
    assert context.process.poll() == -signal.SIGKILL and all(map(holds_no_blocks, generators))
