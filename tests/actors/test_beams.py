"""Beam search: it finds transformers' beams, shares its blocks, and gives the same whatever else is going on."""

import json
import re

import pytest
import torch
import transformers
import trio
from msgspec import structs

from actors_engine import BeamSearchParams, GuidedDecodingParams, RequestError, SamplingParams
from actors_engine.protocol.marks import Mark
from support import SMOLLM, images
from support.edited import with_config
from support.grammar_workers import IN_PROCESS
from support.in_process import served
from support.local import PLAINEST, complete, generate, local_llm, local_runtime, random_prompt
from support.processes import Server, eventually
from support.updates import trained, updatable

FOUR = SamplingParams(use_beam_search=True, n=4, max_tokens=12, ignore_eos=True, logprobs=2)
PROMPT = random_prompt(40, vocab=200)


def four(**changes):
    return structs.replace(FOUR, **changes)


def watch(runtime, act):
    """Calls `act` with each message that the cache manager has handled."""
    handle = runtime.system.cache.handle

    def watched(message, now):
        sent = handle(message, now)
        act(message)
        return sent

    runtime.system.cache.handle = watched


def assert_same_as_transformers(model, reference, prompt, params, **arguments):
    (result,) = model(prompt, params)
    inputs = torch.tensor([result.prompt_token_ids])
    expected = reference.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        do_sample=False,
        num_beams=params.best_of or params.n,
        num_return_sequences=params.n,
        max_new_tokens=params.max_tokens,
        length_penalty=params.length_penalty or 0.0,
        early_stopping={None: True, 0: False, 2: "never"}[params.early_stopping],
        return_dict_in_generate=True,
        output_scores=True,
        **arguments,
    )
    lengths = (expected.beam_indices >= 0).sum(1).tolist()
    beams = [
        row[:length] for row, length in zip(expected.sequences[:, inputs.shape[1] :].tolist(), lengths, strict=True)
    ]
    assert [output.token_ids for output in result.outputs] == beams
    scores = [output.cumulative_logprob / output.length ** (params.length_penalty or 0) for output in result.outputs]
    assert scores == pytest.approx(expected.sequences_scores.tolist(), abs=1e-3)
    return result.outputs


def test_the_beams_are_transformers_whatever_ends_them(checkpoint):
    reference = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(), dtype=torch.float32)
    found = set()
    with local_llm(checkpoint(), dtype="float32") as llm:

        def search(prompt, params):
            return llm.generate([prompt], params, use_tqdm=False)

        # Tokens that the beams like, so that some end early and some do not.
        liked = [output.token_ids[at] for at, output in enumerate(search(PROMPT, FOUR)[0].outputs[:3], 2)]
        for early_stopping, length_penalty in ((None, None), (None, 2.0), (0, 1.0), (0, 2.0), (2, 2.0), (2, -1.0)):
            params = four(stop_token_ids=liked, early_stopping=early_stopping, length_penalty=length_penalty)
            outputs = assert_same_as_transformers(search, reference, PROMPT, params, eos_token_id=liked)
            found.add(tuple((output.length, output.finish_reason) for output in outputs))
        params = four(n=2, best_of=5, stop_token_ids=liked, min_tokens=6, bad_token_ids=[outputs[0].token_ids[0]])
        banned = {"min_new_tokens": 6, "suppress_tokens": params.bad_token_ids, "renormalize_logits": True}
        assert_same_as_transformers(search, reference, PROMPT, params, eos_token_id=liked, **banned)
    assert len(found) > 1 and {reason for beams in found for _, reason in beams} == {"stop", "length"}


@pytest.mark.slow
def test_the_beams_of_smollm2_are_transformers():
    reference = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    question = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
    with local_llm(SMOLLM, dtype="float32") as llm:

        def search(prompt, params):
            return llm.generate([prompt], params, use_tqdm=False)

        full_stop = llm.tokenizer.encode(".")
        params = four(stop_token_ids=full_stop, length_penalty=1.0, early_stopping=0)
        outputs = assert_same_as_transformers(search, reference, question, params, eos_token_id=full_stop)
        assert "stop" in {output.finish_reason for output in outputs}


def test_the_beams_are_the_same_in_a_crowd_and_after_a_preemption(checkpoint):
    (alone,) = generate(checkpoint(), [(PROMPT, FOUR)], **PLAINEST).outputs
    assert len({tuple(output.token_ids) for output in alone}) == 4
    sampled = SamplingParams(max_tokens=60, ignore_eos=True, temperature=1.0, seed=1)
    crowd = [(random_prompt(5, seed, vocab=200), sampled) for seed in range(3)]
    preempted = []

    async def main():
        runtime = local_runtime(checkpoint(), kv_cache_config={"max_tokens": 80, "tokens_per_block": 2})
        async with runtime.open():
            scheduler = runtime.system.scheduler
            watch(runtime, lambda message: preempted.extend(s.id for s in scheduler.waiting if s.joined_at))
            return await complete(runtime, [*crowd, (PROMPT, FOUR), (PROMPT, four(temperature=2.0, top_k=2))])

    assert [result.outputs for result in trio.run(main)[-2:]] == [alone, alone]
    assert min(preempted) < 0, "no beam was preempted"


@pytest.mark.soak
def test_the_beams_are_the_same_after_a_kill():
    body = {"prompt": "Three facts about bees:", "use_beam_search": True, "n": 4, "logprobs": 1}
    body |= {"max_tokens": 48, "ignore_eos": True}
    with Server(SMOLLM) as server:
        expected = server.http.post("/v1/completions", json=body).json()["choices"]

        def steps():
            return server.http.get("/metrics").json()[-1]["iter"]

        before = steps()
        with server.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
            eventually(lambda: steps() > before + 5)
            server.runner.kill()
            assert steps() < before + 48
            events = [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")]
        choices = [choice for event in events for choice in event["choices"]]
        assert [(one["text"], one["logprobs"]) for one in choices] == [
            (one["text"], one["logprobs"]) for one in expected
        ]
        assert "killed by signal 9" in server.log


@pytest.mark.parametrize("reuse", [True, False])
async def test_four_beams_share_their_blocks_and_their_steps(checkpoint, tmp_path, reuse):
    model = with_config(checkpoint(), tmp_path / "longer", max_position_embeddings=2048)

    async def most_pages(params):
        held = [0]
        runtime = local_runtime(model, kv_cache_config={"enable_block_reuse": reuse}, max_num_tokens=1024)
        async with runtime.open():
            watch(runtime, lambda _: held.append(sum(runtime.system.cache.pool.held)))
            await complete(runtime, [(random_prompt(1000, vocab=200), params)])
        return max(held), runtime

    one, _ = await most_pages(SamplingParams(max_tokens=32, ignore_eos=True))
    beams, runtime = await most_pages(four(max_tokens=32))
    assert one < beams < 1.3 * one
    assert (runtime.runner.rows, len(runtime.runner.steps)) == (1000 + 4 * 31, 32)
    assert runtime.system.cache.pool.untouched < 1.4 * one, "old beams fill the cache"
    assert runtime.statistics().counters.hit_rate == 0, "a beam's own blocks count as hits"


@pytest.mark.slow
@pytest.mark.parametrize("drafts", [{}, {"decoding_type": "NGram"}, {"decoding_type": "MTP"}], ids=str)
def test_beams_go_on_from_their_parents_states(recurrent_family, drafts):
    options = {"speculative_config": drafts and recurrent_family.options(drafts["decoding_type"])}
    short, long = (generate(recurrent_family.folder, [(PROMPT, four(max_tokens=n))], **options) for n in (8, 20))
    rows = 2 if drafts else 1  # the state then stays a row behind
    _, *later = (grant.end - grant.start for step in long.steps for grant in step.grants)
    assert (len(later), max(later)) == (19 * 4, rows)
    if drafts != {"decoding_type": "NGram"}:  # there, beams with one parent take turns, and share the row behind
        assert len(long.steps) == 20
        assert long.runtime.runner.rows - short.runtime.runner.rows == 48 * rows
    assert long.runtime.system.cache.pool.untouched < 1.3 * short.runtime.system.cache.pool.untouched


@pytest.mark.slow
@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
def test_a_search_sees_its_image(tmp_path, family):
    images.save(family, tmp_path)
    prompts = [
        images.with_images(images.placeholder(family), images.as_file(images.picture(64, 64, n))) for n in (0, 1)
    ]
    with images.decode_in_this_process():
        searches = generate(tmp_path, [(prompt, four(max_tokens=4)) for prompt in prompts]).outputs
        forced = [four(use_beam_search=False, n=1, max_tokens=1, logprobs=20)] * 2
        firsts = generate(tmp_path, list(zip(prompts, forced, strict=True)), **PLAINEST).outputs
        width_one = generate(tmp_path, [(prompts[0], four(n=1)), (prompts[0], four(use_beam_search=False, n=1))])
    assert searches[0] != searches[1]
    for beams, (first,) in zip(searches, firsts, strict=True):
        assert all(beam.logprobs[0].items() <= first.logprobs[0].items() for beam in beams)
    assert width_one.outputs[0] == width_one.outputs[1]


async def test_without_reuse_a_search_finds_no_blocks_of_another(checkpoint):
    async with (runtime := local_runtime(checkpoint(), PLAINEST)).open():
        results = [result for _ in range(2) for result in await complete(runtime, [(PROMPT, FOUR)])]
    assert [result.cached_tokens for result in results] == [0, 0]


async def test_grammars_and_stop_strings_apply(checkpoint):
    async with (runtime := local_runtime(checkpoint(), hosts=IN_PROCESS)).open():

        async def search(**changes):
            return (await complete(runtime, [(PROMPT, four(**{"ignore_eos": False} | changes))]))[0].outputs

        # The model likes none of these, so they are not among its best tokens.
        digits = await search(guided_decoding=GuidedDecodingParams(regex="[0-9]{3}"))
        assert len({output.text for output in digits}) == 4
        assert all(re.fullmatch("[0-9]{3}", output.text) and output.finish_reason == "stop" for output in digits)

        for ignore_eos in (False, True):
            two = await search(guided_decoding=GuidedDecodingParams(choice=["a", "bb"]), ignore_eos=ignore_eos)
            assert {output.text for output in two} == {"a", "bb"}
        assert two[1].text == two[2].text == two[3].text  # with end tokens, each text could end in two ways

        letters = {"guided_decoding": GuidedDecodingParams(regex="[ab]{20}"), "stop": "ab"}
        stopped = await search(**letters, include_stop_str_in_output=True, min_tokens=3)
        assert len({output.text for output in stopped}) == 4
        assert all(output.stop_reason == "ab" and output.text.find("ab", 1) == output.length - 2 for output in stopped)

        for output in await search(allowed_token_ids=[64, 65], bad_words=["aa"]):
            assert re.fullmatch("[ab]{12}", output.text) and "aa" not in output.text

        (refused, *_) = await search(guided_decoding=GuidedDecodingParams(regex="("))
        assert refused.finish_reason == "error"


@pytest.mark.parametrize("mode", ["wait", "abort"])
async def test_an_update_waits_for_a_search_or_cuts_it_short(checkpoint, mode):
    long = four(max_tokens=40)
    async with (runtime := updatable(checkpoint())).open(), trio.open_nursery() as nursery:
        (before,) = await complete(runtime, [(PROMPT, long)])
        prepared = runtime.control.prepare_update(trained(checkpoint()), None, None, mode)
        under_way = trio.Event()
        counters = runtime.system.scheduler.counters
        has_tokens_at = counters.steps + 3  # a search that is cut short before its first token has no version
        watch(runtime, lambda _: counters.steps >= has_tokens_at and under_way.set())

        async def update_meanwhile():
            await under_way.wait()
            await runtime.control.update(prepared)

        nursery.start_soon(update_meanwhile)
        (during,) = await complete(runtime, [(PROMPT, long)])
    assert {output.weight_version for output in during.outputs} == {"0"}
    if mode == "wait":
        assert during.outputs == before.outputs and runtime.system.marks[Mark.PAUSE_WAITED_FOR_A_SEARCH]
    else:
        assert {output.finish_reason for output in during.outputs} == {"cancelled"}


def test_vllms_beam_search(checkpoint):
    with local_llm(checkpoint()) as llm:
        expected = llm.generate(PROMPT, four(length_penalty=1.0, logprobs=0), use_tqdm=False).outputs
        unscored = llm.generate(PROMPT, four(length_penalty=1.0, logprobs=None), use_tqdm=False).outputs
        assert [output.cumulative_logprob for output in unscored] == [output.cumulative_logprob for output in expected]
        first, second = llm.beam_search([{"prompt_token_ids": PROMPT}, {"prompt": "Hi"}], BeamSearchParams(4, 12, True))
        assert [(beam.tokens, beam.cum_logprob, beam.logprobs) for beam in first.sequences] == [
            (PROMPT + output.token_ids, output.cumulative_logprob, output.logprobs) for output in expected
        ]
        assert all("Hi" in beam.text for beam in second.sequences)
        for width, complaint in ((0, "at least 1"), (17, "max_beam_width=17"), (500, "at most that many$")):
            with pytest.raises(RequestError, match=complaint):
                llm.beam_search(["Hi"], BeamSearchParams(width, 2))
        for changes, complaint in (
            ({"best_of": 3}, "at least n"),
            ({"length_penalty": float("nan")}, "from -10 to 10"),
            ({"return_generation_logits": True}, "does not work with beam search"),
            ({"use_beam_search": False, "best_of": 5}, "unless use_beam_search"),
        ):
            with pytest.raises(RequestError, match=complaint):
                llm.generate("Hi", four(**changes))


async def test_over_http(checkpoint):
    asked = {"use_beam_search": True, "n": 2, "best_of": 4, "max_tokens": 6, "ignore_eos": True}
    async with served(checkpoint(), max_beam_width=4) as server:
        (expected,) = await complete(server.service.runtime, [(PROMPT, SamplingParams(**asked))])
        body = asked | {"prompt": [PROMPT, PROMPT], "prompt_logprobs": 0}
        reply = (await server.http.post("/v1/completions", json=body)).json()
        assert [choice["text"] for choice in reply["choices"]] == [output.text for output in expected.outputs] * 2
        assert all(len(choice["prompt_logprobs"]) == len(PROMPT) for choice in reply["choices"])
        assert reply["usage"]["completion_tokens"] == 4 * 6

        chat = asked | {"messages": [{"role": "user", "content": "Hi"}]}
        whole = (await server.http.post("/v1/chat/completions", json=chat)).json()
        lines = (await server.http.post("/v1/chat/completions", json=chat | {"stream": True})).text.splitlines()
        chunks = [choice for line in lines if line.startswith("data: {") for choice in json.loads(line[6:])["choices"]]
        for choice in whole["choices"]:
            streamed = [chunk["delta"].get("content") or "" for chunk in chunks if chunk["index"] == choice["index"]]
            assert "".join(streamed) == choice["message"]["content"]

        refused = await server.http.post("/v1/completions", json=body | {"best_of": 5})
        assert refused.status_code == 400 and refused.json()["error"]["param"] == "best_of"
