"""Snapshots on real models with recurrent layers: they change no bit, and they do save the work."""

import shutil
from itertools import pairwise

import pytest
import trio

from actors_engine import SamplingParams
from support import tiny
from support.local import PLAINEST, complete, generate, local_runtime, random_prompt
from support.trained import END_THINK, TOKENIZER, words

# As Qwen's: it opens a thought in the prompt, and leaves out those of earlier replies.
THINKING_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content.split('</think>')[-1] }}<|end|>{% endfor %}"
    "{{ '<assistant><think>\n' }}"
)
LETTERS = dict.fromkeys(TOKENIZER.encode("abcdefgh"), 50)
TALK = SamplingParams(max_tokens=200, temperature=2, seed=1, logprobs=1, logit_bias=LETTERS | {tiny.END: 50})
THINK_AND_TALK = SamplingParams(max_tokens=30, temperature=2, seed=1, logprobs=1, logit_bias=LETTERS | {END_THINK: 50})
SYSTEM = {"role": "system", "content": words(20)}


@pytest.fixture(scope="module")
def qwen(checkpoint, tmp_path_factory):
    folder = shutil.copytree(checkpoint("qwen3.5-text"), tmp_path_factory.mktemp("thinking") / "qwen")
    TOKENIZER.save_pretrained(folder)
    return folder


def rendered(messages, template=tiny.TEMPLATE):
    return TOKENIZER.apply_chat_template(messages, chat_template=template, add_generation_prompt=True, tokenize=False)


def chat(model, template, params, **options):
    """Ten turns, whose results are held to those of the plainest run."""

    async def main():
        messages = [SYSTEM]
        results = []
        async with (runtime := local_runtime(model, **options)).open():
            for turn in range(10):
                messages.append({"role": "user", "content": words(2, turn)})
                results += await complete(runtime, [(rendered(messages, template), params)])
                messages.append({"role": "assistant", "content": results[-1].outputs[0].text})
        return results

    results = trio.run(main)
    plain = generate(model, [(result.prompt, params) for result in results], **PLAINEST)
    assert [result.outputs for result in results] == plain.outputs
    return results


def test_a_chat_computes_only_the_new_tokens_of_each_turn(qwen):
    results = chat(qwen, tiny.TEMPLATE, TALK)
    for last, this in pairwise(results):
        so_far = len(last.prompt_token_ids) + len(last.outputs[0].token_ids)
        assert last.outputs[0].finish_reason == "stop"
        assert this.cached_tokens in (so_far - 1, so_far)  # with its stop token, if a step had begun on that


@pytest.mark.parametrize("speculation", [{}, {"decoding_type": "NGram"}])
def test_a_chat_whose_thoughts_are_dropped_is_computed_only_from_the_last_thought_on(qwen, speculation):
    results = chat(qwen, THINKING_TEMPLATE, THINK_AND_TALK, speculative_config=speculation)
    assert any(END_THINK in result.outputs[0].token_ids for result in results)
    before_the_thought = [len(result.prompt_token_ids) - len(TOKENIZER.encode("<think>\n")) for result in results]
    assert [result.cached_tokens for result in results[1:]] == before_the_thought[:-1]


def test_chats_compute_their_system_prompt_once(qwen):
    prompts = [rendered([SYSTEM, {"role": "user", "content": word}]) for word in ("one", "two", "six")]
    run = generate(qwen, [(prompt, TALK) for prompt in prompts], in_turn=True)
    system = len(TOKENIZER.encode(rendered([SYSTEM]).removesuffix("<assistant>")))
    assert [result.cached_tokens for result in run.results] == [0, system, system]


@pytest.mark.parametrize("name", ["qwen3.5-text", "nemotron-h", "lfm2"])
def test_other_prompts_compute_a_common_beginning_twice(checkpoint, name):
    params = SamplingParams(max_tokens=20, ignore_eos=True, logprobs=2)
    jobs = [([*random_prompt(150), 300 + at, *random_prompt(10, at) * 2], params) for at in range(4)]
    drafts = {"decoding_type": "NGram"}
    run = generate(checkpoint(name), jobs, in_turn=True, max_num_tokens=50, speculative_config=drafts)
    assert [result.cached_tokens for result in run.results] == [0, 0, 150, 150]
    assert any(delta.drafted > delta.accepted for delta in run.deltas)
    assert run.outputs == generate(checkpoint(name), jobs, **PLAINEST).outputs
