"""Scenarios with LoRA adapters, and the fake model's slots for them."""

import random
from dataclasses import replace

from msgspec import structs

from actors_engine.gpu.adapters.residents import ResidentAdapters
from actors_engine.protocol.adapters import Adapter
from actors_engine.protocol.config.lora import LoraOptions
from actors_engine.protocol.messages import Prompt


def adapted(weights, adapter):
    """The weights that a row with this adapter meets."""
    return hash((weights, int(adapter.digest, 16))) if adapter else weights


def with_adapter(submit, adapter):
    empty = Prompt.empty(submit.prompt.namespace, adapter)
    return structs.replace(submit, prompt=structs.replace(submit.prompt, namespace=empty.namespace, adapter=adapter))


def with_adapters(scenario):
    """The same load and faults, on more adapters than there are slots. Now and then a name gets a new adapter."""
    rng = random.Random(f"adapters {scenario.seed}")
    by_name = [None, *(Adapter(f"{name}") for name in range(rng.choice([1, 2, 5])))]
    for number, client in enumerate(sorted(scenario.clients, key=lambda client: client.arrives)):
        if rng.random() < 0.15:
            by_name[rng.randrange(1, len(by_name))] = Adapter(f"a{number}")
        adapter = rng.choice(by_name)
        client.submits = [with_adapter(submit, adapter) for submit in client.submits]

    def with_slots(engine):
        options = LoraOptions(max_loras=rng.choice([1, 1, 2, 3]))
        return replace(engine, config=structs.replace(engine.config, enable_lora=True, lora_config=options))

    return replace(with_slots(scenario), servers=list(map(with_slots, scenario.servers)))


class FakeAdapterSlots:
    """A row meets what was last loaded into its slot, which the real `ResidentAdapters` chooses."""

    def __init__(self, config):
        self._residents = ResidentAdapters(config.lora_config.max_loras)
        self._loaded = {}

    def join(self, adapter):
        if adapter and self._residents.join(adapter):
            self._loaded[self._residents.slots[adapter]] = adapter

    def leave(self, adapter):
        if adapter:
            self._residents.leave(adapter)

    def met_by(self, adapter):
        return adapter and self._loaded[self._residents.slots[adapter]]
