"""Speculation changes no token, drafters compute what they should, and relaxed acceptance keeps to its rule."""

import math
import re
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from actors_engine import ConfigError, GuidedDecodingParams, SamplingParams
from actors_engine.gpu.drafters.loop import ModelDrafter
from actors_engine.gpu.drafters.ngram import continuation
from actors_engine.gpu.step.executor import Executor
from actors_engine.protocol.config.engine import EngineConfig, parse_options
from actors_engine.protocol.marks import Mark
from support import tiny
from support.drafts import watch_drafts
from support.edited import with_config
from support.local import PLAINEST, generate, generate_in_waves, random_prompt
from support.steering import near_miss, repeating
from support.thousand_chats import CLIENTS, after_a_thousand_chats
from support.trained import END_THINK, THINK, TOKENIZER, WORDS, words

KINDS = ["MTP", "Eagle3", "NGram", "DraftTarget"]
RELAXED = {"use_relaxed_acceptance_for_thinking": True, "relaxed_topk": 10, "relaxed_delta": 0.6}
SAMPLES = [Path(__file__).parents[1] / "samples" / name for name in ("mtp-0.20.yaml", "mtp-1.0.yaml")]
STYLES = [
    {},
    {"temperature": 0.9, "seed": 1, "n": 2},
    {
        "temperature": 1.3,
        "top_k": 6,
        "top_p": 0.9,
        "seed": 2,
        "stop": [word[2:5] for word in WORDS[::2]],
        "min_tokens": 15,
    },
    {"min_p": 0.05, "seed": 3, "repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": 0.3},
    {"temperature": 1.0, "seed": 4, "stop_token_ids": TOKENIZER.encode("u"), "min_tokens": 20},
]
JOBS = [
    (words(length), SamplingParams(max_tokens=48, logprobs=2, prompt_logprobs=None if at else 1, **style))
    for at, (length, style) in enumerate(zip([3, 12, 1, 9, 12], STYLES, strict=True))
]
ALWAYS_RIGHT = ("zigzag " + "a" * 9, repeating("a", 24, logprobs=2))
PLAIN_OUTPUTS = {}


def plainest(model, jobs=JOBS, **cache):
    def key(job):
        return repr((model, job, cache))

    if missing := {key(job): job for job in jobs if key(job) not in PLAIN_OUTPUTS}:
        options = PLAINEST | {"kv_cache_config": PLAINEST["kv_cache_config"] | cache}
        PLAIN_OUTPUTS.update(zip(missing, generate(model, list(missing.values()), **options).outputs, strict=True))
    return [PLAIN_OUTPUTS[key(job)] for job in jobs]


def wrong_at_first(family, kind):
    return near_miss(family, kind), SamplingParams(max_tokens=12, ignore_eos=True, logprobs=2)


def tokens_per_step(deltas):
    sampled = [delta for delta in deltas if delta.tokens]
    return sum(len(delta.tokens) for delta in sampled) / len(sampled)


@pytest.mark.parametrize("drafts", range(1, 9))
@pytest.mark.parametrize("kind", KINDS)
def test_no_drafter_changes_a_token(family, kind, drafts):
    jobs = [*JOBS, ALWAYS_RIGHT, wrong_at_first(family, kind)]
    run = generate(family.folder, jobs, speculative_config=family.options(kind, drafts), num_threads=1 + drafts % 2)
    assert run.outputs == plainest(family.folder, jobs)
    assert max(delta.accepted for delta in run.deltas) == max(delta.drafted for delta in run.deltas) == drafts
    assert 0 < sum(delta.accepted for delta in run.deltas) < sum(delta.drafted for delta in run.deltas)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.soak
def test_with_windows_chunks_reuse_and_preemption_in_an_fp8_pool(family, kind):
    rounding = {"max_attention_window": [13, 500], "dtype": "fp8"}
    cache = rounding | {"max_tokens": 92, "tokens_per_block": 4, "host_cache_size": 2**20}
    stopped = ("apple ", repeating("b", 9, stop="bbb"))
    # These grow at one pace. Each fits the pool alone, and the two together do not.
    rivals = [(letter, repeating(letter, 110, logprobs=2)) for letter in "cd"]
    # By the last wave, the others have pushed the first one's blocks out to the host tier.
    waves = [[ALWAYS_RIGHT, wrong_at_first(family, kind), stopped], rivals, JOBS * 2, [ALWAYS_RIGHT]]
    options = {"kv_cache_config": cache, "max_num_tokens": 20, "speculative_config": family.options(kind)}
    run = generate_in_waves(family.folder, waves, **options)
    assert run.outputs == plainest(family.folder, [job for wave in waves for job in wave], **rounding)
    wanted = {Mark.PREEMPTED, Mark.HIT, Mark.HOST_HIT, Mark.WINDOW_SLID, Mark.STOP_STRING, Mark.DRAFT_ROWS_RETURNED}
    assert wanted <= set(run.marks)
    assert any(delta.accepted for delta in run.deltas)


@pytest.mark.parametrize("kind", ["MTP", "DraftTarget"])
def test_a_drafter_adds_only_its_own_layers_to_a_block(family, kind):
    layout = generate(family.folder, [], speculative_config=family.options(kind)).runtime.layout
    latent, small = 42 + 12, 2 * 14  # values for a position of one layer
    assert (layout.pages_per_block, layout.page_bytes) == (
        1,
        32 * 4 * (2 * latent + (latent if kind == "MTP" else small)),
    )


@pytest.mark.parametrize("kind", ["MTP", "Eagle3"])
def test_in_bf16(family, kind):
    options = {"dtype": "bfloat16", "speculative_config": family.options(kind)}
    run = generate(family.folder, JOBS, **options)
    assert run.outputs == generate(family.folder, JOBS, dtype="bfloat16", **PLAINEST).outputs
    # Spelling alone gives a greedy stream a word in two steps. In a crowd the rate would depend on the ties.
    assert tokens_per_step(generate(family.folder, JOBS[:1], **options).deltas) > 2


def test_a_model_that_drafts_for_itself_is_always_right(checkpoint):
    """So a drafter meets the target's noise and penalties, and finds its cache entries after a hit."""
    model, sampled = checkpoint("gemma3"), {"temperature": 1.0, "seed": 1, "frequency_penalty": 1.0, "ignore_eos": True}
    stem = random_prompt(70)
    sampled["logit_bias"] = {stem[1]: -100}  # or the first output might lengthen the second prompt's hit
    jobs = [(stem[:length], SamplingParams(**sampled)) for length in (1, 70, 50, 70)]
    options = {"decoding_type": "DraftTarget", "speculative_model": str(model), "max_draft_len": 5}
    run = generate(model, jobs, in_turn=True, speculative_config=options, max_num_tokens=16)
    assert run.outputs == generate(model, jobs, **PLAINEST).outputs
    assert [result.cached_tokens for result in run.results] == [0, 0, 49, 69]
    assert all(delta.accepted == delta.drafted for delta in run.deltas)
    assert tokens_per_step(run.deltas) > 4


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize("kind", ["MTP", "Eagle3"])
def test_draft_logits_agree_with_a_plain_implementation_also_after_a_hit(family, monkeypatch, kind, kernels):
    seen = watch_drafts(monkeypatch)
    prompts = [words(6), words(6)[:24] + "zq" + words(1, 1), words(6)[:21] + "x", words(6)]
    options = {"kernels": kernels, "num_threads": 1, "max_num_tokens": 7, "kv_cache_config": {"tokens_per_block": 8}}
    jobs = [(prompt, SamplingParams(max_tokens=11, ignore_eos=True)) for prompt in prompts]
    jobs.append(("z", repeating("a", 6)))
    run = generate(family.folder, jobs, in_turn=True, speculative_config=family.options(kind), **options)
    assert [result.cached_tokens for result in run.results] == [0, 23, 20, 35, 0]
    assert {sequence for sequence, *_ in seen} == {0, 1, 2, 3, 4}
    assert any(delta.accepted for delta in run.deltas)
    for _, known, drafts, logits in seen:
        torch.testing.assert_close(logits, family.draft_logits(family.plain[kind], known, drafts), atol=2e-4, rtol=0)


@pytest.mark.parametrize("backend", ["llguidance", pytest.param("xgrammar", marks=pytest.mark.slow)])
def test_a_grammar_masks_every_draft_relaxed_or_not(family, backend):
    pattern = "((apple|bricks|cloud|dingy) ){6}"
    guided = {"max_tokens": 60, "logprobs": 1, "guided_decoding": GuidedDecodingParams(regex=pattern)}
    params = [SamplingParams(**guided), SamplingParams(**guided, temperature=1.0, seed=1, n=3)]
    jobs = [(opening + words(2), style) for opening in ("", "<think>") for style in params]
    (outsider,) = TOKENIZER.encode("z")  # which the drafter then always proposes, and the grammar never allows
    jobs.append(("<think>", SamplingParams(**guided, logit_bias={outsider: 100})))
    loose = family.options("MTP", 4, **RELAXED | {"relaxed_topk": tiny.VOCAB, "relaxed_delta": 1.0})
    run = generate(family.folder, jobs, speculative_config=loose, guided_decoding_backend=backend)
    assert run.outputs[:2] == generate(family.folder, jobs[:2], guided_decoding_backend=backend, **PLAINEST).outputs
    assert all(re.fullmatch(pattern, choice.text) for choices in run.outputs for choice in choices)
    assert run.marks[Mark.DRAFT_FORBIDDEN]
    misled = max(delta.sequence for delta in run.deltas)
    assert tokens_per_step([delta for delta in run.deltas if delta.sequence != misled]) > 1.5


# Relaxed acceptance.


def thoughts(opening, **sampling):
    params = SamplingParams(max_tokens=90, ignore_eos=True, logprobs=1, **sampling)
    return [(opening + words(1 + seed, seed), params) for seed in range(4)]


def test_mtp_gives_over_two_tokens_a_step_and_more_while_thinking(family):
    def strict_and_relaxed(jobs):
        for rule in ({}, RELAXED):
            yield generate(family.folder, jobs, in_turn=True, speculative_config=family.options("MTP", **rule))

    for opening in ("", "<think>apple </think>"):
        strict, relaxed = strict_and_relaxed(thoughts(opening, logit_bias={THINK: -100, END_THINK: -100}))
        assert relaxed.outputs == strict.outputs
        assert tokens_per_step(relaxed.deltas) == tokens_per_step(strict.deltas) > 2

    strict, relaxed = strict_and_relaxed([(near_miss(family, "MTP"), SamplingParams(max_tokens=3, ignore_eos=True))])
    assert [len(delta.tokens) for delta in strict.deltas] == [1, 1, 1]
    assert [len(delta.tokens) for delta in relaxed.deltas] == [1, 2]


@pytest.mark.parametrize(("top_k", "delta"), [(10, 0.6), (3, 1.0), (10, 0.03)])
def test_relaxed_output_keeps_to_its_rule_through_markers_reuse_and_preemption(family, top_k, delta):
    (begin,), (end,) = TOKENIZER.encode("l"), TOKENIZER.encode("r")  # so that thinking comes and goes
    rule = {"relaxed_topk": top_k, "relaxed_delta": delta}
    options = family.options("MTP", begin_thinking_phase_token=begin, end_thinking_phase_token=end, **RELAXED | rule)
    cache = {"max_tokens": 200, "tokens_per_block": 4}
    params = SamplingParams(max_tokens=4, ignore_eos=True, logprobs=1)
    inside_and_outside = [(near_miss(family, "MTP", top_k, delta, begin, end), params), ([end], params)]
    waves = [inside_and_outside, thoughts("") * 2]
    run = generate_in_waves(family.folder, waves, speculative_config=options, kv_cache_config=cache)
    assert {Mark.PREEMPTED, Mark.HIT} <= set(run.marks)
    texts = [result.prompt_token_ids + result.outputs[0].token_ids for result in run.results]
    again = generate(family.folder, [(text, SamplingParams(max_tokens=1, prompt_logprobs=1)) for text in texts])
    lenient = strict = 0
    for result, text, (scored,) in zip(run.results, texts, again.outputs, strict=True):
        first = len(result.prompt_token_ids)
        assert result.outputs[0].logprobs == scored.prompt_logprobs[first - 1 :]
        for at, scores in enumerate(result.outputs[0].logprobs, first):
            chosen, best = scores[text[at]], max(score.logprob for score in scores.values())
            thinking = [token for token in (end, *text[:at]) if token in (begin, end)][-1] == begin
            assert chosen.rank <= (top_k if thinking else 1)
            assert math.exp(best) - math.exp(chosen.logprob) <= delta + 1e-6
            lenient, strict = lenient + (chosen.rank > 1), strict + (not thinking)
    assert lenient and strict


def test_relaxed_acceptance_takes_nothing_that_is_banned(family):
    """N-grams propose what the prompt holds, banned or not."""
    forced, tempting = TOKENIZER.encode("ac")
    ways = [
        {"logit_bias": {forced: 100}},
        {"logit_bias": {forced: 100, tempting: -100}},
        {"logit_bias": {forced: 100}, "stop_token_ids": [tempting], "min_tokens": 40},
    ]
    options = family.options("NGram", **RELAXED | {"relaxed_topk": tiny.VOCAB, "relaxed_delta": 1.0})
    jobs = [("<think>acacac", SamplingParams(max_tokens=40, **way)) for way in ways]
    (free,), (biased,), (too_early,) = generate(family.folder, jobs, speculative_config=options).outputs
    assert tempting in free.token_ids
    assert biased.token_ids == too_early.token_ids == [forced] * 40


# Padding.


@pytest.mark.parametrize("kind", [None, *KINDS])
def test_padding_rows_full_of_garbage_change_nothing(family, monkeypatch, kind):
    launch, drafts = Executor.launch, {False: {}, True: {}}

    def watched(self, step):
        for sequence, slot in self._slots.items():
            drafts[soiling] |= {(sequence, slot.length, at): draft for at, draft in enumerate(slot.drafts)}
        if soiling:
            soil(self, step)
        return launch(self, step)

    def soil(self, step):
        buffers = [self._row_buffers, self._logit_buffers]
        if isinstance(self.drafter, ModelDrafter):
            buffers += [self.drafter._row_buffers, self.drafter._draft_buffers]
        for tensor in (self.pool.pages[-1], self._verifier.logits, *(t for b in buffers for t in b._tensors.values())):
            if tensor.is_floating_point():
                tensor.fill_(math.nan if step.step % 2 else 1e30)
        self._sampler.state.tokens[-1].random_(tiny.VOCAB)

    jobs = [*JOBS, ("a", repeating("a", 40)), ("a", SamplingParams(max_tokens=9))]
    expected = plainest(family.folder, jobs)
    options = {"max_batch_size": 16, "max_num_tokens": 40, "max_seq_len": 256}
    options |= {"cuda_graph_config": {"batch_sizes": [3, 16], "enable_padding": True}}
    options |= {"speculative_config": family.options(kind) if kind else None}
    monkeypatch.setattr(Executor, "launch", watched)
    soiling = False
    clean = generate(family.folder, jobs, **options)
    soiling = True
    run = generate(family.folder, jobs, **options)
    assert run.outputs == expected
    assert run.outputs == clean.outputs
    assert any(len(step.grants) < done.bucket == 16 for step, done in zip(run.steps, run.reports, strict=False))
    common = drafts[False].keys() & drafts[True].keys()
    assert all(drafts[False][place] == drafts[True][place] for place in common)
    assert len(common) > 20 or not kind


@pytest.mark.parametrize(
    ("graphs", "buckets"),
    [({"batch_sizes": [2, 4]}, {0, 2}), ({"batch_sizes": [4], "enable_padding": True}, {0, 4}), (None, {0})],
)
def test_a_step_runs_as_a_bucket_only_as_configured(checkpoint, graphs, buckets):
    jobs = [("Hi" * count, SamplingParams(max_tokens=4 * count, ignore_eos=True)) for count in (1, 2, 3)]
    assert {done.bucket for done in generate(checkpoint(), jobs, cuda_graph_config=graphs).reports} == buckets


@pytest.mark.parametrize(
    ("sample", "drafts"),
    [
        pytest.param(SAMPLES[0], None, marks=pytest.mark.soak),
        pytest.param(SAMPLES[1], None, marks=pytest.mark.soak),  # the same options, as the next test shows
        *(pytest.param(SAMPLES[drafts % 2], drafts, marks=pytest.mark.soak) for drafts in (1, 2, 4, 5, 6, 7, 8)),
    ],
)
def test_a_thousand_chats_finish_with_relaxed_mtp_on_padded_batches(family, tmp_path, sample, drafts):
    def length(index):
        return 64 if index < CLIENTS else 12 + index % 13

    flags = f"--max_draft_len {drafts}" if drafts else ""
    with after_a_thousand_chats(family.folder, sample, flags, tmp_path / "trace.json", length) as server:
        reply = server.complete(prompt="<think>apple ", max_tokens=40, ignore_eos=True).json()
        assert reply["choices"][0]["avg_decoded_tokens_per_iter"] > 1.5
        assert server.metric("spec_decode_num_accepted_tokens") > 5000


def test_both_spellings_of_that_users_options_say_the_same():
    old, new = (parse_options(EngineConfig, {"model": "m"}, yaml.safe_load(path.read_text())) for path in SAMPLES)
    assert old == new
    assert (new.speculative_config.most_drafts, new.cuda_graph_config.buckets(128)[-3:]) == (3, [80, 100, 128])


# What is refused, and the n-grams.


def test_drafters_that_do_not_fit_are_refused_at_start_up(family, checkpoint, tmp_path):
    wide = with_config(checkpoint(), tmp_path / "wide", vocab_size=4000)
    (wide / "tokenizer.json").unlink()
    eagle = family.options("Eagle3")
    for model, options, complaint in [
        (checkpoint(), {"decoding_type": "MTP"}, "has no MTP layer"),
        (checkpoint("deepseek"), {"decoding_type": "MTP"}, "has no MTP layer in its weights"),
        (
            checkpoint(),
            {"decoding_type": "DraftTarget", "speculative_model": str(wide)},
            "another vocabulary, of 4000 tokens, not 331",
        ),
        (
            checkpoint(),
            family.options("DraftTarget", speculative_model=other_tokens(checkpoint(), tmp_path)),
            "other t",
        ),
        (checkpoint(), eagle, "hidden size of 44"),
        (family.folder, eagle | {"speculative_model": str(checkpoint())}, "is not an Eagle3 model"),
        (family.folder, eagle | {"eagle3_layers_to_capture": None}, r"cannot read the layers \[-2, 0, 1\]"),
        (family.folder, eagle | {"eagle3_layers_to_capture": [1]}, "tensor fc.weight .* has shape"),
        (checkpoint(), {"decoding_type": "Eagle3"}, "needs speculative_config.speculative_model"),
        (checkpoint(), {"decoding_type": "NGram", "speculative_model": "x"}, "has no use with NGram"),
        (checkpoint(), {"decoding_type": "NGram", "max_draft_len": 16}, "max_draft_len"),
        (checkpoint(), {"max_draft_len": 2}, "needs a decoding_type"),
        (checkpoint(), {"decoding_type": "NGram", "relaxed_topk": 5}, "needs use_relaxed_acceptance"),
        (checkpoint(), {"decoding_type": "NGram", **RELAXED}, "the tokenizer has no token <think>"),
        (family.folder, {"decoding_type": "MTP", **RELAXED, "end_thinking_phase_token": 999}, "no token 999"),
        (family.folder, {"decoding_type": "MTP", **RELAXED, "end_thinking_phase_token": THINK}, "the same token"),
    ]:
        with pytest.raises(ConfigError, match=complaint):
            generate(model, [], speculative_config=options)


def other_tokens(model, root):
    folder = shutil.copytree(model, root / "other")
    tiny.sentencepiece_tokenizer().save(str(folder / "tokenizer.json"))
    return str(folder)


@pytest.mark.parametrize(
    ("text", "longest", "drafts"),
    [
        ("a", 4, ""),
        ("abc", 4, ""),
        ("abcd-a", 4, "b"),  # as far ahead as the match reaches back
        ("abcdefghij-abcde", 2, "fghi"),
        ("ab1-cb2-ab", 4, "1-"),  # the longest match
        ("ab1-cb2-ab", 1, "2"),  # and of those the latest
        ("ababab", 4, "abab"),
    ],
)
def test_an_ngram_drafts_what_followed_before(text, longest, drafts):
    assert continuation(text, 4, longest) == drafts
