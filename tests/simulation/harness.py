"""What a simulated engine and cluster share: slow links between actors, and clients that check their output."""

import random
from collections import Counter
from dataclasses import replace

import trio
from msgspec import structs

from actors_engine.protocol import messages as m
from actors_engine.protocol.errors import OverloadedError

from .beams import plain_beam
from .fake_model import Outcome, plain_run, token_bytes
from .images import as_read
from .processors import RAISES
from .scenario import BROKEN, FATAL, POISONOUS, UNSOUND

MAX_MESSAGES = 200_000  # beyond this, the actors are going in circles
DRAIN_SECONDS = 5000  # simulated seconds for all to drain
LINK_SIZE = 2  # so that senders do wait


class Harness:
    """A mixin for a system of actors. The subclass defines `started`, `inject`, `explains` and the checks."""

    hits_its_earlier_blocks = False

    def set_up(self, scenario, log):
        self.scenario = scenario
        self.log = log
        self.rng = random.Random(scenario.seed)
        self.messages = 0
        self.submits = []
        self._links = {}
        for address, core in self.cores.items():
            core.handle = self._watched(address, core.handle)

    def oldest_weights(self):
        """That a request may get if it arrives now."""
        return 0

    def totals(self):
        return self.messages, Counter(self.marks)

    def _watched(self, address, handle):
        def watched(message, now):
            self.messages += 1
            assert self.messages < MAX_MESSAGES, "the actors are going in circles"
            if self.log:
                self.log(now, address, message)
            sent = handle(message, now)
            self.check(address, message, sent)
            return sent

        return watched

    def post_from(self, sender):
        async def post(address, message):
            if (sender, address) not in self._links:
                self._links[sender, address], link = trio.open_memory_channel(LINK_SIZE)
                name = f"{sender} to {address}"
                self.nursery.start_soon(self._carry, link, address, name, name=name)
            await self._links[sender, address].send(message)

        return post

    async def _carry(self, link, address, name):
        rng = random.Random(f"{self.scenario.seed} {name}")  # so that a new link changes no other's delays
        async for message in link:
            await self.random_delay(rng)
            await self.deliver(address, message)

    async def random_delay(self, rng=None):
        rng = rng or self.rng
        if self.scenario.longest_delay and rng.random() < 0.5:
            await trio.sleep(rng.uniform(0, self.scenario.longest_delay))

    async def run_scenario(self):
        async with self.started():
            with trio.move_on_after(DRAIN_SECONDS) as waiting:
                async with trio.open_nursery() as nursery:
                    for fault in self.scenario.faults:
                        nursery.start_soon(self._inject_later, fault)
                    for client in self.scenario.clients:
                        nursery.start_soon(self._chat, client)
            assert not waiting.cancelled_caught, "the requests did not drain"
            await trio.sleep(DRAIN_SECONDS)
            self.check_drained()
            messages, _ = self.totals()
            await trio.sleep(DRAIN_SECONDS)
            assert self.totals()[0] == messages, "an idle engine is busy"

    async def _inject_later(self, fault):
        await trio.sleep(fault.time)
        if self.log:
            self.log(trio.current_time(), "FAULT", fault)
        self.inject(fault)

    async def _chat(self, client):
        config = self.scenario.config
        longest = self.scenario.layout.max_seq_len
        reply = (await self.run_client(client))[0].tokens
        if client.turns > 1:
            submit = client.submits[0]
            kept = self.rng.choice([None, None, self.rng.randint(0, len(reply))])
            prompt = submit.prompt.followed_by([*reply[:kept], *[1] * self.rng.randrange(3)])
            if len(prompt) < longest and (config.enable_chunked_prefill or len(prompt) <= config.max_num_tokens):
                max_tokens = min(submit.task.max_tokens, longest - len(prompt))
                submit = structs.replace(submit.with_max_tokens(max_tokens), prompt=prompt)
                await self._chat(replace(client, submits=[submit], arrives=0.0, turns=client.turns - 1))

    async def run_client(self, client):
        await trio.sleep(client.arrives)
        while True:
            try:
                stream = self.clients.open(client.submits)
                self.submits += client.submits
                break
            except OverloadedError:
                await trio.sleep(self.rng.uniform(0.1, 1))
        began = trio.current_time()
        outcomes = [Outcome(weights=self.oldest_weights()) for _ in client.submits]

        async def abort_twice():
            await trio.sleep(client.aborts_after)
            stream.abort()
            stream.abort()

        async with trio.open_nursery() as nursery:
            if client.aborts_after is not None:
                nursery.start_soon(abort_twice)
            async for deltas in stream:
                for choice, delta in deltas:
                    outcome = outcomes[choice]
                    if delta.version:
                        assert not outcome.tokens, "a second version"
                        assert int(delta.version.name) >= outcome.weights, "a request got replaced weights"
                        outcome.weights = int(delta.version.name)
                    outcome.tokens += delta.tokens
                    outcome.logprobs += delta.logprobs
                    outcome.prompt_logprobs += delta.prompt_logprobs
                    outcome.cached_tokens += delta.cached_tokens
                    outcome.drafted += delta.drafted
                    outcome.accepted += delta.accepted
                    outcome.text += delta.text
                    outcome.pooled += delta.pooled
                    outcome.ending = delta.ending
                    if delta.ending:
                        self._check_outcome(client, client.submits[choice], outcome, trio.current_time() - began)
                await trio.sleep(client.reads_every)
        return outcomes

    def _check_outcome(self, client, submit, outcome, seconds):
        layout = self.scenario.layout
        plain = plain_beam(submit, layout, outcome) if submit.task.beams else plain_run(submit, layout, outcome.weights)
        reason = outcome.ending.reason
        if outcome.cached_tokens and not any(other.task.beams for other in self.submits):  # lost beams leave blocks
            prefix = tuple(as_read(submit.prompt)[: outcome.cached_tokens])
            salt = submit.prompt.namespace
            sources = [other for other in self.submits if other.prompt.namespace == salt]
            if not self.hits_its_earlier_blocks:
                sources = [other for other in sources if other is not submit]
            # A stop string is found in the text, and by then the runner may have computed further tokens.
            unstopped = (structs.replace(other, text=m.TextOptions()) for other in sources)
            replies = (plain_run(other, self.scenario.layout, outcome.weights).tokens for other in unstopped)
            texts = ((*as_read(other.prompt), *reply) for other, reply in zip(sources, replies, strict=True))
            assert any(text[: len(prefix)] == prefix for text in texts), "a hit on what nobody with this salt computed"
        assert outcome.accepted <= min(outcome.drafted, max(len(outcome.tokens) - 1, 0)), "drafts were miscounted"
        breaks_the_runner = submit.task.sampling.seed in (POISONOUS, BROKEN)
        limits = [limit for limit in (submit.timeout, client.aborts_after) if limit is not None]
        slack = client.reads_every + 200 * self.scenario.longest_delay + 1e-6
        assert not limits or seconds <= min(limits) + slack, "an abort or a deadline came late"
        grammar = submit.grammar and submit.grammar.text
        assert not (outcome.tokens and (breaks_the_runner or grammar == UNSOUND)), (
            "a request ran that should have failed"
        )
        if reason in ("stop", "length") or outcome.ending == plain.ending:
            assert outcome == plain, "the output differs from the plain run's"
            return
        for part in ("tokens", "logprobs", "prompt_logprobs"):
            ours = getattr(outcome, part)
            assert ours == getattr(plain, part)[: len(ours)], "the output differs from the plain run's"
        assert outcome.text == "".join(token_bytes(token, True).decode() for token in outcome.tokens), "text was lost"
        must_fail = breaks_the_runner or submit.processor == RAISES or grammar in (UNSOUND, FATAL)
        is_justified = {
            "cancelled": client.aborts_after is not None
            or any("abort" in fault.kind for fault in self.scenario.faults),
            "timeout": submit.timeout and seconds >= submit.timeout - 1e-6,
            "error": grammar == UNSOUND
            if outcome.ending.refused
            else must_fail or self.explains(str(outcome.ending.cause)),
        }
        assert is_justified[reason], f"an innocent request ended with {outcome.ending}"
