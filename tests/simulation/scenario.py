"""All that a seed decides before the run: the configuration, the load and the faults."""

import random
from dataclasses import dataclass, field, replace

from msgspec import structs

from actors_engine.protocol.cache_kinds import Full, Recurrent, Window
from actors_engine.protocol.config.engine import CacheTransceiverOptions, EngineConfig, parse_options
from actors_engine.protocol.config.router import RouterConfig
from actors_engine.protocol.constraints import Grammar
from actors_engine.protocol.layout import KvLayout, plan_layout
from actors_engine.protocol.messages import Generate, Prompt, Submit, TextOptions
from actors_engine.protocol.model_info import CachedLayer, KeysAndValues, ModelInfo, RecurrentState, StatePart
from actors_engine.protocol.sampling import Sampling

VOCAB = 12
LONG_TIMEOUT_MS = 2_000_000  # a transfer that times out even so was stuck
BYTES_PER_POSITION = 8  # of one layer
STATE_PAGE_BYTES = 64
# A sequence with one of these seeds kills every runner that computes it, or has logits that are not finite.
POISONOUS = -1
BROKEN = -2
# A grammar with one of these texts is refused, or kills every matcher that follows it.
UNSOUND = "unsound"
FATAL = "fatal"
LAYOUTS = [{}] * 9 + [{"tp_size": 2}, {"pp_size": 2}, {"pp_size": 3}, {"tp_size": 2, "pp_size": 2}]


@dataclass
class Client:
    submits: list[Submit]
    arrives: float = 0.0
    aborts_after: float | None = None
    reads_every: float = 0.0
    turns: int = 1  # each next one's prompt goes on from some or all of the last reply


@dataclass
class Fault:
    time: float
    kind: str  # die, freeze, lag, fail to start, or change the weights; or what the trainer does, and its mode
    worker: str = "runner"  # or a grammar worker; in a cluster also the whole server, or the link to it
    server: int = 0


@dataclass
class Scenario:
    seed: int
    model: ModelInfo
    config: EngineConfig
    layout: KvLayout
    clients: list[Client] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    longest_delay: float = 0.0  # of a message
    draft_accuracy: str = "right"  # of the drafter: right, wrong or random
    routing: RouterConfig | None = None
    servers: list["Scenario"] = field(default_factory=list)


def plain_scenario(seed=0, windows=(None,), positions=96, state_units=0, **options):
    """With `state_units`, the model also has a recurrent layer, whose state has so many units of a small page each."""
    layers = tuple(CachedLayer(Window(window) if window else Full(), KeysAndValues(1, 1)) for window in windows)
    if state_units:
        layers += (CachedLayer(Recurrent(), RecurrentState((StatePart(state_units, STATE_PAGE_BYTES // 4, 1),), 1)),)
    model = ModelInfo(
        family="stand-in", vocab_size=VOCAB, max_positions=positions, layers=len(layers), cached_layers=layers
    )
    config = parse_options(EngineConfig, {"model": "stand-in", "kv_cache_config": {"max_tokens": 256}}, options)
    if config.speculative_config.decoding_type == "MTP":
        widest = Full() if None in windows else Window(max(windows))
        drafter = structs.replace(model, layers=1, cached_layers=(CachedLayer(widest, KeysAndValues(1, 1)),))
        model = structs.replace(model, drafter=drafter)
    return Scenario(seed, model, config, plan_layout(model, config, 2**40))


def draw_scenario(seed, speculates, is_recurrent):
    rng = random.Random(seed)
    block = rng.choice([1, 2, 4, 4, 8])
    reuse = rng.random() < 0.85
    windows = rng.choice([[None], [None], [None, 5], [9, 9, None], [3, 12, None, 12], [6]])
    speculation, draft_accuracy = _draw_speculation(seed) if speculates else ({}, "right")
    layers = len(windows) + (speculation.get("decoding_type") == "MTP")
    block_bytes = block * layers * BYTES_PER_POSITION
    state_units = random.Random(f"states {seed}").choice([1, 2, 3]) if is_recurrent else 0
    if state_units:  # pages are rounded up, and the smallest host tier must also hold a state
        block_bytes = (layers + state_units) * max(block_bytes, STATE_PAGE_BYTES) + STATE_PAGE_BYTES
    scenario = plain_scenario(
        seed,
        windows=windows,
        state_units=state_units,
        max_batch_size=rng.choice([1, 2, 4, 8, 16]),
        max_num_tokens=rng.choice([1, 3, 8, 16, 64]),
        max_queue_size=rng.choice([3, 100]),
        disable_overlap_scheduler=rng.random() < 0.2,
        enable_chunked_prefill=rng.random() < 0.9,
        stall_timeout=rng.choice([2, 30]),
        kv_cache_config={
            "tokens_per_block": block,
            "max_tokens": block * (rng.choice([4, 6, 10, 16, 32, 64]) + state_units),
            "enable_block_reuse": reuse,
            "enable_partial_reuse": rng.random() < 0.8,
            "host_cache_size": reuse * rng.choice([0, 0, 0, 1, 8, 64, 64]) * block_bytes,
        },
        scheduler_config={"capacity_scheduler_policy": rng.choice(["MAX_UTILIZATION"] * 3 + ["GUARANTEED_NO_EVICT"])},
        speculative_config=speculation,
        **random.Random(f"ranks {seed}").choice(LAYOUTS),
    )
    scenario.draft_accuracy = draft_accuracy
    scenario.longest_delay = rng.choice([0, 0.002, 0.03])
    span = rng.choice([0.01, 1, 5])
    hostile = rng.random() < 0.25
    themes = [rng.choices(range(VOCAB), k=scenario.layout.max_seq_len) for _ in range(2)]
    scenario.clients = [_draw_client(rng, scenario, themes, span, hostile) for _ in range(rng.randint(1, 16))]
    for client in scenario.clients if state_units else ():
        client.turns = rng.choice([1, 1, 2, 3])
    kinds = ["die", "die", "freeze", "lag", "fail to start"]
    scenario.faults = [Fault(rng.uniform(0, span + 2), rng.choice(kinds)) for _ in range(rng.choice([0, 0, 1, 2, 5]))]
    if rng.random() < 0.4:
        for client in rng.sample(scenario.clients, rng.randint(1, len(scenario.clients))):
            grammar = Grammar("regex", rng.choice(["a", "b", "c", "d", "e", *[UNSOUND, FATAL] * hostile]))
            client.submits = [structs.replace(submit, grammar=grammar) for submit in client.submits]
        for _ in range(rng.choice([0, 1, 2, 4])):
            kind = rng.choice(["die", "die", "freeze"])
            worker = rng.choice(["compiler", "matcher", "matcher"])
            scenario.faults.append(Fault(rng.uniform(0, span + 2), kind, worker))
    if rng.random() < 0.03:
        scenario.faults += [Fault(0, "fail to start")] * 3 + [Fault(rng.uniform(0, span), "die")]
    scenario.faults += [Fault(0, "change the weights")] * random.Random(f"weights {seed}").choice([0] * 10 + [1, 3])
    return scenario


def as_cluster(scenario):
    rng = random.Random(f"cluster {scenario.seed}")
    policies = ["round_robin", "load_balancing", "kv_cache_aware", "kv_cache_aware"]
    scenario.routing = RouterConfig(
        context_urls=("context",) * rng.choice([0, 1, 1, 1, 1, 2]),
        generation_urls=("generation",) * rng.choice([1, 1, 2]),
        context_policy=rng.choice(policies),
        generation_policy=rng.choice(policies),
        max_local_prefill_length=rng.choice([None, 0, 8]),
        max_retries=rng.choice([0, 1, 100]),
        request_timeout=rng.choice([0.5, 3000, 3000]),
    )
    transfers = CacheTransceiverOptions(
        backend="DEFAULT", kv_transfer_timeout_ms=rng.choice([30, 500, LONG_TIMEOUT_MS])
    )
    for _ in scenario.routing.servers:
        cache = scenario.config.kv_cache_config
        reuse = rng.random() < 0.85
        cache = structs.replace(
            cache,
            enable_block_reuse=reuse,
            enable_partial_reuse=rng.random() < 0.8,
            host_cache_size=reuse * cache.host_cache_size,
        )
        config = structs.replace(
            scenario.config,
            max_batch_size=rng.choice([1, 2, 4, 16]),
            kv_cache_config=cache,
            cache_transceiver_config=transfers,
        )
        layout = plan_layout(scenario.model, config, 2**40)
        scenario.servers.append(replace(scenario, seed=rng.random(), config=config, layout=layout, servers=[]))
    latest = max(client.arrives for client in scenario.clients) + 0.5
    for _ in range(rng.choice([0, 0, 1, 2, 4])):
        scenario.faults.append(
            Fault(rng.uniform(0, latest), rng.choice(["die", "die", "freeze"]), rng.choice(["server", "link"]))
        )
    for fault in scenario.faults:
        fault.server = rng.randrange(len(scenario.servers))
    return scenario


def with_a_trainer(scenario):
    rng = random.Random(f"trainer {scenario.seed}")
    for engine in [scenario, *scenario.servers]:
        engine.config = structs.replace(engine.config, enable_weight_updates=True)
    kinds = ["update wait"] * 4 + ["update abort", "spoil wait", "reset keep", "sleep wait", "sleep abort"]
    kinds += ["pause keep", "pause keep", "pause wait", "pause abort"]
    servers = max(len(scenario.servers), 1)
    for _ in range(rng.randint(1, 4) * servers):
        time = rng.choice(scenario.clients).arrives + rng.uniform(0, 0.3)
        scenario.faults.append(Fault(time, rng.choice(kinds), "trainer", rng.randrange(servers)))
        if rng.random() < 0.3:
            worker = rng.choice(["runner", "link"]) if scenario.servers else "runner"
            scenario.faults.append(Fault(time + rng.uniform(0, 1), "die", worker, rng.randrange(servers)))
    return scenario


def _draw_speculation(seed):
    """It has a separate generator, so that a seed's other draws do not depend on it."""
    rng = random.Random(f"speculation {seed}")
    options = {
        "decoding_type": rng.choice(["NGram", "MTP", "MTP"]),
        "max_draft_len": rng.choice([1, 3, 8]),
        "max_concurrency": rng.choice([None, None, 2]),
    }
    return options, rng.choice(["right", "wrong", "random", "random"])


def _draw_client(rng, scenario, themes, span, hostile):
    longest = scenario.layout.max_seq_len
    config = scenario.config
    limit = longest - 1 if config.enable_chunked_prefill else min(longest - 1, config.max_num_tokens)
    length = rng.choice([limit, rng.randint(1, limit), *(rng.randint(1, min(limit, most)) for most in (4, 12, 12))])
    shared = rng.choice([0, length, length, rng.randint(0, length)])
    prompt = (*rng.choice(themes)[:shared], *rng.choices(range(VOCAB), k=length - shared))
    sampling = Sampling(
        seed=rng.choice([POISONOUS, BROKEN]) if hostile and rng.random() < 0.2 else rng.randrange(3),
        stop_tokens=(0,) * (rng.random() < 0.3),
        prompt_logprobs=0 if rng.random() < 0.2 else None,
    )
    task = Generate(min(rng.choice([1, 4, 12, 30, 30]), longest - length), sampling)
    text = TextOptions(stop=rng.choice([(), (), ("b",), ("c", "de", "aaf")]))
    priority = rng.choice([0.5, 0.5, 0.0, 0.51, 1.0])
    salt = rng.choice(["", "", "", "tenant"])
    timeout = rng.uniform(0, 2) if rng.random() < 0.1 else None
    branch_points = (shared,) if scenario.layout.states and rng.random() < 0.3 else ()
    submit = Submit(
        0, Prompt(prompt, salt, branch_points=branch_points), task, text=text, priority=priority, timeout=timeout
    )
    return Client(
        submits=[submit.with_sampling(choice=choice) for choice in range(rng.choice([1, 1, 1, 3]))],
        arrives=rng.uniform(0, span),
        aborts_after=rng.choice([0, rng.uniform(0, 0.1), rng.uniform(0, 2)]) if rng.random() < 0.3 else None,
        reads_every=rng.choice([0, 0, 0, 3]),
    )
