"""Logits processors that are quick, slow or erratic, or that raise. None may be called twice for one token."""

import random
from collections import Counter

import trio
from msgspec import structs

from actors_engine.protocol import messages as m

RAISES = "raises"  # at its third token
SECONDS = {"quick": [0.001], "slow": [0.1], "erratic": [0, 0.001, 0.001, 0.03, 1], RAISES: [0.001, 0.1]}


def raw_logits(tokens):
    return str(hash(tuple(tokens))).encode()


def processed_logits(generated, logits):
    return str(hash((*generated, *logits))).encode()


def with_processors(scenario):
    """A search cannot have any, but may share its steps with sequences that do."""
    rng = random.Random(f"processors {scenario.seed}")
    for client in rng.sample(scenario.clients, rng.randint(1, len(scenario.clients))):
        if client.submits[0].task.beams:
            continue
        processor = rng.choice(list(SECONDS))
        submits = (submit.with_sampling(has_processors=True) for submit in client.submits)
        client.submits = [structs.replace(submit, processor=processor) for submit in submits]
    return scenario


class SimulatedThreads:
    def __init__(self, rng):
        self.rng = rng
        self.calls = Counter()  # by sequence

    async def host(self, inbox, post):
        async def run(call):
            await trio.sleep(self.rng.choice(SECONDS[call.processor]))
            if call.processor == RAISES and len(call.generated) == 2:
                returned = m.ProcessorReturned(call.sequence, error="it raised")
            else:
                returned = m.ProcessorReturned(call.sequence, processed_logits(call.generated, call.logits))
            await post(m.Address.PROCESSORS, returned)

        async with trio.open_nursery() as nursery:
            async for call in inbox:
                assert len(call.generated) == self.calls[call.sequence], "a processor is not called once for each token"
                self.calls[call.sequence] += 1
                nursery.start_soon(run, call)
