"""Every two features work together on a real model: both are at work, and the output is the plainest run's."""

import contextlib
import copy
import math
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache, partial
from itertools import combinations
from unittest import mock

import pytest
import trio
from msgspec import structs
from transformers import AutoConfig

from actors_engine import ConfigError, DisaggregatedParams, GuidedDecodingParams, SamplingParams
from actors_engine.gpu.kernels.cpu.kernels import CpuKernels
from actors_engine.gpu.pool import KvPool
from actors_engine.gpu.weights.quantised import Quantised
from actors_engine.protocol import messages as m
from actors_engine.protocol.config.engine import EngineConfig, parse_options
from actors_engine.protocol.layout import plan_layout
from actors_engine.server.engine.adapters_at_start import AdaptersAtStart
from support.adapters import write_adapter
from support.cluster import all_blocks_return, routed
from support.features import COVER, DRAFTERS, FEATURES, GRAMMARS, LONG_COVER, PAIRS, QUICK_COVER
from support.grammar_workers import IN_PROCESS
from support.images import LAST_TOKEN, as_file, picture, with_an_encoder
from support.local import PLAINEST, complete, local_runtime
from support.steering import clear_miss, near_miss, repeating
from support.trained import END_THINK, THINK, TOKENIZER, words
from support.trained_attention import SharedKvFamily, SinksFamily
from support.updates import update

NOTHING_ON = PLAINEST | {
    "max_batch_size": 8,
    "kv_cache_config": {"enable_block_reuse": False, "enable_partial_reuse": False, "tokens_per_block": 4},
}
STYLES = [{}, {"temperature": 0.9, "seed": 1}, {"temperature": 1.0, "seed": 2, "frequency_penalty": 0.1}]
pytestmark = pytest.mark.usefixtures("no_image_worker")
sighted = cache(with_an_encoder)
TWO_WORDS = GuidedDecodingParams(regex="([a-z]{5} ){2}")


def ban_a_third(req_id, logits, token_ids, stream_ptr, client_id):
    logits[..., sum(token_ids[0]) % 3 :: 3] = -math.inf


@cache
def bias_for(folder):
    return [token % 5 for token in range(AutoConfig.from_pretrained(folder).get_text_config().vocab_size)]


def drafter_kinds(features):
    return [FEATURES[name].options["speculative_config"]["decoding_type"] for name in features & {*DRAFTERS}]


def with_two_images(job, number):
    """In the place of as many tokens as they take. The first is the same in all jobs, and the second in every other."""
    text, params = job
    tokens = TOKENIZER.encode(text)
    files = [as_file(picture(18, 12)), as_file(picture(12, 12, number % 2))]
    prompt = [*tokens[:1], LAST_TOKEN, *tokens[7:8], LAST_TOKEN, *tokens[12:]]
    return {"prompt_token_ids": prompt, "multi_modal_data": {"image": files}}, params


def waves(family, features, room=0):
    """Prompts that share a beginning; others, which push those out of a small pool; and the first ones again.

    Then come those that make sure of an accepted draft, a relaxed acceptance and a rejected draft.
    `room` is what the pool has been given for recurrent states.
    """
    logprobs = 1 if "logprobs" in features else None

    def job(prompt, max_tokens=14, **style):
        fixed_length = "guided_decoding" not in style
        style["return_generation_logits"] = "returned logits" in features and "use_beam_search" not in style
        return prompt, SamplingParams(max_tokens=max_tokens, ignore_eos=fixed_length, logprobs=logprobs, **style)

    first = [job(words(3) + words(2, at), **style) for at, style in enumerate(STYLES)]
    if "`embedding_bias`" in features:
        first.append(job(words(2) * 2, embedding_bias=bias_for(family.folder)))
    if "logits processors" in features:
        first.append(job(words(3) + words(1, 5), logits_processor=ban_a_third))
    choices = {"n": 2, "temperature": 50.0} if "`n`" in features else {"temperature": 1.0}  # so hot that two differ
    second = [job(words(5, 7), seed=3, **choices), job(words(6, 8))]
    if {*GRAMMARS} & features:
        second.append(job(words(4, 9), guided_decoding=TWO_WORDS))
        if "logits processors" in features:
            second.append(job(words(2, 9), guided_decoding=TWO_WORDS, logits_processor=ban_a_third))
    searches = []  # they come last, with some company
    if "beam search" in features:
        beams = {"use_beam_search": True, "n": 3}
        searches += [job(words(3) + words(1, 5), 5, **beams), first[1]]
        searches += [job(words(2, 6), 5, guided_decoding=TWO_WORDS, **beams)] * bool({*GRAMMARS} & features)
    if "images" in features:
        for wave in (first, second, searches):
            wave[:] = [with_two_images(each, number) for number, each in enumerate(wave)]
    thoughts = [job("<think>" + words(2, seed) * 2, 38) for seed in range(5) if "relaxed acceptance" in features]
    if "preemption" in features:  # each of these ends up as long as the pool
        length = 62 + room * 2 // 3
        second += [job(words(1, seed), length, temperature=1.0, seed=seed) for seed in range(3)]
    again = first[:2] if "block reuse" in features else []
    steered = []
    makes_first_token_elsewhere = "disaggregation" in features and "weight updates" not in features
    undrafted = 1 + makes_first_token_elsewhere
    for kind in drafter_kinds(features):
        steered.append(("aaa", repeating("a", 6, logprobs=logprobs)))
        if "relaxed acceptance" in features:
            steered.append(job(near_miss(family, kind, undrafted=undrafted), 6))
        if family.is_recurrent:
            steered.append(job(clear_miss(family, kind, undrafted), 6))
    return [first, second + thoughts[:1], *([single] for single in again + thoughts[1:] + steered), searches]


@cache
def adapter_of(model):
    """It is so weak that it changes the logprobs, but not the tokens to which the prompts steer."""
    return write_adapter(model, model.with_name("adapter"), strength=0.002, target_modules=["o_proj"])


def engine(family, features, *layers):
    layers = [*layers, *(feature.options for name, feature in FEATURES.items() if name in features)]
    layers += [{"speculative_config": family.options(kind)} for kind in drafter_kinds(features)]
    model = adapter_of(family.folder) if "LoRA adapters" in features else family.folder
    has_real_loop = bool({"a runner's death", "weight updates"} & features)
    make = partial(local_runtime, model, *layers, killable=has_real_loop, hosts=IN_PROCESS)
    runtime = make()
    if room := room_for_states(runtime):
        return make(kv_cache_config={"max_tokens": runtime.config.kv_cache_config.max_tokens + room})
    return runtime


def room_for_states(runtime):
    """In tokens, for three sequences and a snapshot. The small pools are sized for keys and values alone."""
    roomy = structs.replace(runtime.config.kv_cache_config, max_tokens=None)
    layout = plan_layout(
        AdaptersAtStart(runtime.config).read_model(lambda _: None)[0],
        structs.replace(runtime.config, kv_cache_config=roomy),
        2**30,
    )
    return 4 * layout.pages_per_state // layout.pages_per_block * layout.tokens_per_block


def spy(owner, method):
    """Records the calls of a method, which works as before."""
    return mock.patch.object(owner, method, autospec=True, side_effect=getattr(owner, method))


class Trial:
    def __init__(self, family, features):
        self.folder = family.folder
        self.features, self.outputs, self.prompts = features, [], []
        self.servers = [engine(family, features, NOTHING_ON) for _ in range(1 + ("disaggregation" in features))]
        self.waves = waves(family, features, room_for_states(self.servers[0]))
        self.steps_in_flight = self.lenient = 0

    async def run(self):
        async with contextlib.AsyncExitStack() as stack:
            pools = stack.enter_context(spy(KvPool, "__init__"))
            sums = stack.enter_context(spy(CpuKernels, "add_in_order"))
            kept_experts = stack.enter_context(spy(CpuKernels, "keep_experts"))
            quantised = stack.enter_context(spy(Quantised, "__init__"))
            if len(self.servers) == 2:
                front = await stack.enter_async_context(routed(self.servers[:1], self.servers[1:]))
            else:
                await stack.enter_async_context((front := self.servers[0]).open())
            for server in self.servers:
                self._watch(server)
                if "weight updates" in self.features:
                    await update(server, self.folder)
            for wave in self.waves:
                results = await self._complete(front, wave)
                self.outputs += [result.outputs for result in results]
                self.prompts += [result.prompt_token_ids for result in results]
            await all_blocks_return(*self.servers)
        self.pool_dtypes = {str(call.args[0].pages.dtype) for call in pools.call_args_list}
        self.sums_across_ranks = sums.call_count
        self.schedulers_at_work = sum(bool(scheduler.steps) for scheduler in self.servers[-1].system.schedulers)
        self.expert_sets = {call.args[-1] for call in kept_experts.call_args_list}
        self.codes = {call.args[0].scheme.codes for call in quantised.call_args_list}
        self.marks = sum((server.system.marks for server in self.servers), Counter())
        self.steps = [step for server in self.servers for step in server.runner.steps]
        reports = [done for server in self.servers for done in server.runner.reports]
        self.deltas = [delta for done in reports for delta in done.deltas]
        self.padded = any(done.bucket > len(done.deltas) > 0 for done in reports)
        self.planned_ahead = self.steps_in_flight > self.servers[0].config.pipeline_parallel_size
        self.prompts_in_chunks = any(
            grant.start < grant.end < len(join.tokens)
            for step in self.steps
            for join in step.joins
            for grant in step.grants
            if grant.sequence == join.sequence
        )

    async def _complete(self, front, wave):
        """A processor stays in its caller's process, so that caller hands its request over itself, without a router."""
        if len(self.servers) == 1:
            return await complete(front, wave)
        routed_results = iter(await complete(front, [job for job in wave if not job[1].logits_processor]))
        return [await self._hand_over(job) if job[1].logits_processor else next(routed_results) for job in wave]

    async def _hand_over(self, job):
        context, generation = self.servers
        (first,) = await complete(context, [job], disaggregated_params=DisaggregatedParams(request_type="context_only"))
        ticket = structs.replace(first.disaggregated_params, request_type="generation_only")
        return (await complete(generation, [job], disaggregated_params=ticket))[0]

    def _watch(self, server):
        scheduler = server.system.cores[m.Address.SCHEDULER]  # or the coordinator of several
        handle = scheduler.handle

        def watched(message, now):
            sent = handle(message, now)
            self.steps_in_flight = max(self.steps_in_flight, len(scheduler.in_flight))
            is_report = isinstance(message, m.StepDone | m.JointStepDone)
            is_due = is_report and scheduler.counters.steps == 5 and server is self.servers[-1]
            if is_due and "a runner's death" in self.features:
                server.runner.ranks[0].kill()
            return sent

        scheduler.handle = watched


@pytest.fixture(scope="module")
def plainest():
    """Of the precision and the layout that these features have. It always has logprobs."""
    outputs = defaultdict(dict)

    async def run(family, features, jobs):
        kept = frozenset(name for name in features if FEATURES[name].rounds_differently or name in GRAMMARS)
        known = outputs[family, kept]
        if missing := [job for job in jobs if repr(job) not in known]:
            async with (runtime := engine(family, kept, PLAINEST)).open():
                results = await complete(
                    runtime, [(text, structs.replace(params, logprobs=1)) for text, params in missing]
                )
            known.update({repr(job): result.outputs for job, result in zip(missing, results, strict=True)})
        return copy.deepcopy([known[repr(job)] for job in jobs])

    return run


@pytest.fixture(scope="module")
def sinks_family(tmp_path_factory):
    return SinksFamily(tmp_path_factory.mktemp("sinks_family"))


@pytest.fixture(scope="module")
def shared_kv_family(tmp_path_factory):
    return SharedKvFamily(tmp_path_factory.mktemp("shared_kv_family"))


def with_what_they_need(features):
    features = {*features, *(need for name in features for need in FEATURES[name].needs)}
    if {"overlap", "pipeline parallel"} <= features:  # decoding alone gives no more steps than there are stages
        features.add("chunking")
    if {"host tier", "attention DP"} <= features:  # two pools need more to overflow
        features.add("preemption")
    return features | {"MTP"} if "relaxed acceptance" in features and not features & {*DRAFTERS} else features


def cases(sets, *marks):
    names = (" + ".join(features[:2]) + f" + {len(features) - 2} more" * (len(features) > 2) for features in sets)
    return [pytest.param(features, marks=marks, id=name) for features, name in zip(sets, names, strict=True)]


EACH_PAIR = cases([pair for pair in PAIRS if pair not in COVER], pytest.mark.soak)
EACH_PAIR_FOR_TEXT = [case for case in EACH_PAIR if "images" not in case.values[0]]  # only Qwen3.5 reads images
RECURRENT_SAMPLE = [("MTP", "xgrammar")]
REST_OF_THE_COVER = [features for features in COVER if features not in RECURRENT_SAMPLE]


@pytest.mark.parametrize("features", [*cases(QUICK_COVER), *cases(LONG_COVER, pytest.mark.soak), *EACH_PAIR_FOR_TEXT])
async def test_features_work_together(family, plainest, features):
    await check(family, partial(plainest, family), {*features} - {"images"})


@pytest.mark.parametrize(
    "features", [*cases(RECURRENT_SAMPLE, pytest.mark.slow), *cases(REST_OF_THE_COVER, pytest.mark.soak), *EACH_PAIR]
)
async def test_features_work_together_with_recurrent_layers(recurrent_family, plainest, features):
    family = sighted(recurrent_family) if "images" in features else recurrent_family
    await check(family, partial(plainest, family), features)


@pytest.mark.parametrize("features", cases(COVER, pytest.mark.soak))
async def test_features_work_together_with_attention_sinks(sinks_family, plainest, features):
    await check(sinks_family, partial(plainest, sinks_family), without_what_it_lacks(sinks_family, features))


@pytest.mark.parametrize("features", cases(COVER, pytest.mark.soak))
async def test_features_work_together_with_shared_kv(shared_kv_family, plainest, features):
    await check(
        shared_kv_family, partial(plainest, shared_kv_family), without_what_it_lacks(shared_kv_family, features)
    )


def without_what_it_lacks(family, features):
    """EAGLE-3 stands in for MTP."""
    return {"EAGLE-3" if name == "MTP" else name for name in features} - {"images", *family.lacks}


async def check(family, plainest, features):
    trial = Trial(family, features := with_what_they_need(features))
    with trio.fail_after(300):
        await trial.run()
    jobs = [job for wave in trial.waves for job in wave]
    thinking = [at for at, prompt in enumerate(trial.prompts) if THINK in prompt]
    for at, (ours, plain) in enumerate(zip(trial.outputs, await plainest(features, jobs), strict=True)):
        if "logprobs" not in features:
            total = {} if jobs[at][1].use_beam_search else {"cumulative_logprob": None}  # a beam always has it
            plain = [replace(choice, logprobs=None, **total) for choice in plain]
        assert ours == plain or at in thinking

    texts = [trial.prompts[at] + trial.outputs[at][0].token_ids for at in thinking]
    scored = await plainest(features, [(text, SamplingParams(max_tokens=1, prompt_logprobs=1)) for text in texts])
    for at, text, (again,) in zip(thinking, texts, scored, strict=True):
        for position in range(len(trial.prompts[at]), len(text)):
            scores = again.prompt_logprobs[position - 1]
            chosen, best = scores[text[position]], max(score.logprob for score in scores.values())
            is_thinking = [token for token in text[:position] if token in (THINK, END_THINK)][-1] == THINK
            assert chosen.rank <= (10 if is_thinking else 1) and math.exp(best) - math.exp(chosen.logprob) <= 0.6
            trial.lenient += chosen.rank > 1

    if family.is_recurrent and features & {*DRAFTERS}:  # a state has had to leave a draft out
        assert any(delta.accepted < delta.drafted for delta in trial.deltas)
    idle = [name for name in features if not FEATURES[name].proof(trial)]
    assert not idle, f"not at work: {idle}"
    unasked = [name for name, feature in FEATURES.items() if feature.rounds_differently and name not in features]
    assert not [name for name in unasked if FEATURES[name].proof(trial)], "a proof holds without its feature"


@pytest.mark.parametrize(
    "name", [name for name, feature in FEATURES.items() if feature.rounds_differently and name != "images"]
)
async def test_what_the_plain_run_shares_has_an_effect_of_its_own(family, plainest, name):
    jobs, needs = waves(family, set())[0][:1], {*FEATURES[name].needs}
    assert await plainest(family, {name} | needs, jobs) != await plainest(family, needs, jobs)


def test_the_quick_runs_cover_every_pair():
    assert {frozenset(pair) for features in COVER for pair in combinations(features, 2)} == set(map(frozenset, PAIRS))


@pytest.mark.parametrize(
    "options",
    [
        {"speculative_config": {"decoding_type": ["MTP", "NGram"]}},
        {"guided_decoding_backend": "llguidance,xgrammar"},
        {"quantization": "int4,int8"},
    ],
)
def test_the_pairs_that_cannot_exist_are_refused(options):
    with pytest.raises(ConfigError, match=r"decoding_type|guided_decoding_backend|quantization"):
        parse_options(EngineConfig, {"model": "any"}, options)
