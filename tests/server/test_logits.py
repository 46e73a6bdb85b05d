"""Logits processors, `embedding_bias` and returned logits."""

import math
import pickle
import threading
from collections import defaultdict

import pytest
import torch
import transformers
import trio

from actors_engine import LLM, GenerationError, GuidedDecodingParams, LogitsProcessor, RequestError, SamplingParams
from actors_engine.actors import processors
from actors_engine.protocol.marks import Mark
from actors_engine.server.engine import logits as logits_module
from support.local import PLAINEST, complete, generate, local_runtime, random_prompt
from support.processes import runner_of

PROMPT = random_prompt(21)
BOTH = {"return_context_logits": True, "return_generation_logits": True}


def params(max_tokens=8, **fields):
    return SamplingParams(max_tokens=max_tokens, ignore_eos=True, **fields)


class Counting(LogitsProcessor):
    """It has a state, so a call too many or too few changes the tokens."""

    def __init__(self):
        self.calls = defaultdict(list)

    def __call__(self, req_id, logits, token_ids, stream_ptr, client_id):
        self.calls[req_id].append((token_ids, logits.clone()))
        logits[..., len(self.calls[req_id]) % 3 :: 3] = -math.inf


def forcing(token):
    def force(req_id, logits, token_ids, stream_ptr, client_id):
        logits.fill_(-math.inf)
        logits[0, 0, token] = 0

    return force


@pytest.fixture(scope="module")
def llm(checkpoint):
    with LLM(checkpoint(), num_threads=1, dtype="float32", max_num_tokens=8) as llm:
        yield llm


@pytest.fixture(scope="module")
def vocab(checkpoint):
    return transformers.AutoConfig.from_pretrained(checkpoint()).vocab_size


def test_returned_logits_are_those_of_transformers(llm, checkpoint):
    result = llm.generate(PROMPT, params(n=2, temperature=1.0, seed=1, **BOTH))
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(), dtype=torch.float32)
    for choice in result.outputs:
        with torch.no_grad():
            expected = model(torch.tensor([PROMPT + choice.token_ids[:-1]])).logits[0]
        torch.testing.assert_close(result.context_logits, expected[: len(PROMPT)], atol=1e-3, rtol=1e-3)
        torch.testing.assert_close(choice.generation_logits, expected[len(PROMPT) - 1 :], atol=1e-3, rtol=1e-3)
        assert choice.logprobs is choice.prompt_logprobs is choice.cumulative_logprob is None
    assert pickle.loads(pickle.dumps(result)).outputs == result.outputs

    alone = llm.generate(PROMPT, params(return_context_logits=True))  # although the prompt is now in the cache
    assert alone.context_logits.equal(result.context_logits) and alone.outputs[0].generation_logits is None


def test_a_streams_logits_grow_with_its_tokens(llm):
    whole = llm.generate(PROMPT, params(return_generation_logits=True))
    for partial in llm.generate_async(PROMPT, params(return_generation_logits=True), streaming=True):
        (choice,) = partial.outputs
        assert choice.generation_logits.equal(whole.outputs[0].generation_logits[: choice.length])
    assert choice.length == 8 and partial.context_logits is None


def test_a_processor_sees_each_tokens_raw_logits_and_the_tokens_before_it(llm):
    counting = Counting()
    result = llm.generate(PROMPT, params(n=2, temperature=1.0, seed=2, logits_processor=counting, logprobs=2, **BOTH))
    for choice, req_id in zip(result.outputs, sorted(counting.calls), strict=True):
        texts, seen = zip(*counting.calls[req_id], strict=True)
        assert list(texts) == [[PROMPT + choice.token_ids[:count]] for count in range(8)]
        assert torch.cat(seen, 1).equal(choice.generation_logits[None])
        assert all(token % 3 != count % 3 for count, token in enumerate(choice.token_ids, 1))
        scored = llm.generate(PROMPT + choice.token_ids, params(1, prompt_logprobs=2)).outputs[0]
        assert choice.logprobs == scored.prompt_logprobs[-8:]
    assert result.request_id == min(counting.calls)


def test_processors_run_in_order_and_before_the_bias_and_the_grammar(llm, vocab):
    def tokens(**fields):
        return llm.generate(PROMPT, params(2, **fields)).outputs[0].token_ids

    def flatten(req_id, logits, token_ids, stream_ptr, client_id):
        logits.zero_()

    assert tokens(logits_processor=[forcing(5), forcing(9)]) == [9, 9]
    assert tokens(logits_processor=flatten, embedding_bias=torch.eye(vocab)[7]) == [7, 7]
    guided = SamplingParams(logits_processor=forcing(5), guided_decoding=GuidedDecodingParams(regex="zz"))
    assert llm.generate(PROMPT, guided).outputs[0].text == "zz"


def test_torch_has_one_thread_in_a_processor_and_keeps_the_callers_count():
    counts = []
    chain = logits_module.ProcessorChain((lambda *_: counts.append(torch.get_num_threads()),), 1, ())
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        chain((), bytes(8))
        assert (counts, torch.get_num_threads()) == ([1], 2)
    finally:
        torch.set_num_threads(before)


def test_a_bias_is_added_to_the_logits(llm, vocab):
    bias = torch.randn(vocab, generator=torch.Generator().manual_seed(0)).mul(3).bfloat16()
    bias[llm.generate(PROMPT, params()).outputs[0].token_ids[0]] = -math.inf
    (choice,) = llm.generate(PROMPT, params(embedding_bias=bias, return_generation_logits=True)).outputs
    assert choice.token_ids == (choice.generation_logits + bias).argmax(-1).tolist()
    assert choice.token_ids != choice.generation_logits.argmax(-1).tolist()
    assert llm.generate(PROMPT, params(embedding_bias=bias.tolist())).outputs[0].token_ids == choice.token_ids


def test_processed_logprobs_take_in_the_processors(checkpoint):
    job = PROMPT, params(2, logits_processor=forcing(5), logprobs=3)
    ((choice,),) = generate(checkpoint(), [job], logprobs_mode="processed_logprobs").outputs
    assert [{token: score.logprob for token, score in scores.items()} for scores in choice.logprobs] == [{5: 0}] * 2


def dividing(req_id, logits, token_ids, stream_ptr, client_id):
    return 1 / (len(token_ids[0]) - len(PROMPT) - 3)


@pytest.mark.parametrize(
    ("processor", "cause", "tokens"),
    [
        (dividing, "dividing raised ZeroDivisionError", 3),
        (lambda *_: exit(1), "raised SystemExit", 0),
        (lambda _, logits, *rest: logits[0, 0, :1].fill_(math.nan), "a value is NaN", 0),
        (lambda _, logits, *rest: logits.fill_(-math.inf), "no token is left", 0),
    ],
)
def test_a_processor_that_fails_ends_only_its_request(llm, processor, cause, tokens):
    failed, other = llm.generate([PROMPT] * 2, [params(logits_processor=processor), params(logprobs=1)])
    assert (failed.outputs[0].finish_reason, failed.outputs[0].length) == ("error", tokens)
    assert other.outputs == llm.generate(PROMPT, params(logprobs=1)).outputs
    with pytest.raises(GenerationError, match=cause):
        llm.generate(PROMPT, params(logits_processor=processor))


def test_a_processor_that_hangs_holds_up_no_other_request(llm):
    called = threading.Event()
    may_go_on = threading.Event()

    def hang(*_):
        called.set()
        may_go_on.wait()

    expected = llm.generate(PROMPT, params(logits_processor=Counting(), logprobs=1)).outputs
    held = llm.generate_async(PROMPT, params(logits_processor=[Counting(), hang], logprobs=1))
    assert called.wait(60)
    try:
        other = llm.generate_async(PROMPT, params(logits_processor=Counting(), logprobs=1))
        assert other.result(60).outputs == expected and not held.outputs[0].token_ids
    finally:
        may_go_on.set()
    assert held.result(60).outputs == expected


@pytest.mark.soak
def test_a_processor_is_called_once_for_each_token_when_the_runner_is_killed(llm):
    def kill(req_id, logits, token_ids, *_):
        if len(token_ids[0]) == len(PROMPT) + 3:
            runner.kill()

    runner = runner_of()
    expected = llm.generate(PROMPT, params(logits_processor=Counting(), **BOTH))
    result = llm.generate(PROMPT, params(logits_processor=[counting := Counting(), kill], **BOTH))
    assert result.outputs == expected.outputs and result.context_logits.equal(expected.context_logits)
    assert len(counting.calls[result.request_id]) == 8 and runner_of().pid != runner.pid


def test_results_that_are_always_late_change_nothing(checkpoint, monkeypatch):
    def jobs():
        fields = {"logits_processor": Counting(), "temperature": 1.0, "logprobs": 1, **BOTH}
        return [(random_prompt(9, seed), params(seed=seed, **fields)) for seed in range(3)]

    plain = generate(checkpoint(), jobs(), **PLAINEST)
    for name in ("WAIT", "WAIT_FOR_EACH", "WAIT_ALONE"):
        monkeypatch.setattr(processors, name, 0)
    late = generate(checkpoint(), jobs(), num_threads=1, max_num_tokens=8)
    assert late.outputs == plain.outputs and late.marks[Mark.MASK_LATE] >= 3 * 8
    assert all(a.context_logits.equal(b.context_logits) for a, b in zip(late.results, plain.results, strict=True))


@pytest.mark.parametrize("ranks", [{"pp_size": 2}, {"tp_size": 2}])
def test_context_logits_do_not_depend_on_chunks_with_several_ranks(checkpoint, ranks):
    jobs = [(PROMPT, params(2, return_context_logits=True))]
    (plain,) = generate(checkpoint("llama-even"), jobs, tp_size=ranks.get("tp_size", 1), **PLAINEST).results
    (chunked,) = generate(checkpoint("llama-even"), jobs, num_threads=1, max_num_tokens=8, **ranks).results
    assert len(chunked.context_logits) == len(PROMPT) and chunked.context_logits.equal(plain.context_logits)


async def test_a_processor_is_not_called_with_logits_that_are_not_finite(checkpoint, monkeypatch):
    runtime = local_runtime(checkpoint(), num_threads=1)
    async with runtime.open():
        executor = runtime.runner.executor
        monkeypatch.setattr(executor._logit_passes, "replay", lambda *_: executor._verifier.logits.fill_(math.inf))
        with trio.fail_after(60):
            (result,) = await complete(runtime, [(PROMPT, params(logits_processor=(counting := Counting())))])
    assert "NaN or infinite" in result.outputs[0].stop_reason and not counting.calls


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("logits_processor", "f", "is a str"),
        ("logits_processor", [Counting], "not an instance"),
        ("logits_processor", lambda token_ids, logits: logits, r"other parameters.*\(req_id, logits, token_ids"),
        ("embedding_bias", [1.0], r"shape \[1\]; give .* each of the model's \d+ tokens"),
        ("embedding_bias", {1: 2.0}, "more than numbers"),
        ("embedding_bias", math.nan, "NaN"),
        ("embedding_bias", -math.inf, "no token is left"),
    ],
)
def test_bad_values_are_refused(llm, vocab, name, value, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        llm.generate(PROMPT, params(**{name: [value] * vocab if isinstance(value, float) else value}))
    assert refusal.value.param == name


def test_too_many_logits_are_refused_with_what_would_work(llm, vocab, monkeypatch):
    monkeypatch.setattr(logits_module, "MAX_RETURNED_BYTES", 30 * vocab * 4)
    with pytest.raises(RequestError, match="set max_tokens to 4 or less"):
        llm.generate(PROMPT, params(5, n=2, **BOTH))
    assert llm.generate(PROMPT, params(4, n=2, **BOTH)).finished
    with pytest.raises(RequestError, match="shorten the prompt to 30 tokens"):
        llm.generate(random_prompt(31), params(return_context_logits=True))
    assert len(llm.generate(random_prompt(30), params(return_context_logits=True)).context_logits) == 30
