"""Scenarios in which the model is pooled: an encoder, or a decoder at its last token or at all of them."""

import random
from dataclasses import replace

from msgspec import structs

from actors_engine.protocol.config.engine import CacheTransceiverOptions
from actors_engine.protocol.config.pooling import fit_to_pooling
from actors_engine.protocol.config.speculation import SpeculativeConfig
from actors_engine.protocol.layout import plan_layout
from actors_engine.protocol.messages import Pool, TextOptions
from actors_engine.protocol.pooling import Pooling, PoolingMode

EVERY_TOKEN = b"all"  # as a task's `token_types`, which no actor reads, it tells the fake model what to pool


def pooled_vector(task, states):
    return str(hash(tuple(states if task.token_types == EVERY_TOKEN else states[-1:]))).encode()


def as_pooling(scenario):
    """The same load and faults, with the options that such a model can have. A cluster becomes replicas."""
    kind = random.Random(f"pooling {scenario.seed}").choice(["encoder", "last token", "mean"])
    pooled = _with_model(scenario, kind)
    if scenario.routing:
        pooled.routing = structs.replace(scenario.routing, context_urls=())
        pooled.servers = [_with_model(server, kind) for server in scenario.servers[: len(pooled.routing.servers)]]
        for fault in pooled.faults:
            fault.server %= len(pooled.servers)
    layout = pooled.layout
    longest = layout.max_seq_len if pooled.config.enable_chunked_prefill else layout.tokens_per_step
    task = Pool(b"" if kind == "last token" else EVERY_TOKEN)
    for client in pooled.clients:
        prompt = client.submits[0].prompt
        prompt = structs.replace(prompt, tokens=prompt.tokens[: min(longest, layout.max_seq_len)])
        changes = {"prompt": prompt, "task": task, "grammar": None, "text": TextOptions(detokenize=False)}
        client.submits = [structs.replace(submit, **changes) for submit in client.submits]
        client.turns = 1
    return pooled


def _with_model(scenario, kind):
    mode = PoolingMode.LAST_TOKEN if kind == "last token" else PoolingMode.MEAN
    model = structs.replace(scenario.model, drafter=None, pooling=Pooling(mode=mode, hidden_size=1))
    config = structs.replace(
        scenario.config, speculative_config=SpeculativeConfig(), cache_transceiver_config=CacheTransceiverOptions()
    )
    if kind != "last token":
        config = structs.replace(config, kv_cache_config=structs.replace(config.kv_cache_config, host_cache_size=0))
    if kind == "encoder":
        model = structs.replace(model, cached_layers=(), cache_numbers=(None,) * model.layers)
        config = structs.replace(config, pipeline_parallel_size=1)
    config = fit_to_pooling(config, model)
    return replace(scenario, model=model, config=config, layout=plan_layout(model, config, 2**40))
