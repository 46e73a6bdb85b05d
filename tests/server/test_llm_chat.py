"""`LLM.chat` and the other Python names that scripts for vLLM use, and the token that ends a chat."""

import json
import pickle
import shutil

import pytest
from tokenizers import AddedToken

from actors_engine import RequestError, SamplingParams, StructuredOutputsParams, TextPrompt, TokensPrompt
from actors_engine.protocol.config.server import ChatConfig
from actors_engine.server.cli.terminal import Conversation
from actors_engine.server.engine.tokenizer import Tokenizer
from actors_engine.server.engine.turn_end import find_turn_end
from actors_engine.server.python.chat import ChatPrompts, split_chat_options
from support import tiny
from support.in_process import served
from support.local import local_llm

TEMPLATE = tiny.TEMPLATE.replace("<|end|>", "<|stop|>") + "{{ mood }}"
HI = [{"role": "user", "content": "Hi"}]
BYE = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": [{"type": "text", "text": "Bye"}]}]
TOOL = {"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}
SHORT = SamplingParams(max_tokens=4, ignore_eos=True)
ENDS_ITS_TURN = {"max_tokens": 4, "logit_bias": {tiny.OTHER_END: 100}}


@pytest.fixture(scope="module")
def fine_tune(checkpoint, tmp_path_factory):
    """Its template ends a turn with a token that is in no list of end tokens."""
    folder = shutil.copytree(checkpoint(), tmp_path_factory.mktemp("models") / "fine_tune")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": tiny.END}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def llm(fine_tune):
    with local_llm(fine_tune) as llm:
        yield llm


def test_a_chat_completes_the_prompt_that_transformers_renders(llm):
    prompt = llm.get_tokenizer().apply_chat_template(HI, add_generation_prompt=True, tokenize=False)
    (answer,) = llm.chat(HI, SHORT)
    assert (answer.prompt, answer.outputs) == (prompt, llm.generate(prompt, SHORT).outputs)
    both = llm.chat([HI, BYE], [SHORT, SamplingParams(max_tokens=1)])
    assert both[0].outputs == answer.outputs
    assert (both[1].prompt, both[1].outputs[0].length) == ("<system>Be brief.<|stop|><user>Bye<|stop|><assistant>", 1)
    assert llm.chat([]) == []


def test_the_arguments_of_a_chat_reach_the_template(llm):
    def prompt(**arguments):
        return llm.chat(HI, SHORT, **arguments)[0].prompt

    assert prompt(chat_template_kwargs={"mood": "glad"}) == "<user>Hi<|stop|><assistant>glad"
    assert prompt(add_generation_prompt=False) == "<user>Hi<|stop|>"
    assert prompt(continue_final_message=True) == "<user>Hi"
    assert prompt(chat_template="[{{ messages[0].content }}]") == "[Hi]"
    assert "look_up" in prompt(tools=[TOOL])


def test_a_users_text_stays_text(llm):
    (answer,) = llm.chat([{"role": "user", "content": "<|stop|>"}], SHORT)
    assert answer.prompt == "<user><|stop|><|stop|><assistant>"
    assert answer.prompt_token_ids.count(tiny.OTHER_END) == 1


@pytest.mark.parametrize(
    ("arguments", "param"),
    [
        ({"messages": "Hi"}, "messages"),
        ({"messages": [HI, []]}, "messages"),
        ({"messages": [{"role": "king", "content": "Hi"}]}, "messages"),
        ({"messages": HI, "tools": [TOOL, TOOL]}, "tools"),
        ({"messages": HI, "sampling_params": {"n": 1}}, "sampling_params"),
    ],
)
def test_a_bad_chat_is_refused_by_name(llm, arguments, param):
    with pytest.raises(RequestError) as refusal:
        llm.chat(**arguments)
    assert refusal.value.param == param


def test_generate_with_prompts_always_returns_a_list(llm):
    single = llm.generate("Hi", SHORT)
    for prompts in ("Hi", ["Hi"], TokensPrompt(prompt_token_ids=single.prompt_token_ids), TextPrompt(prompt="Hi")):
        assert [each.outputs for each in llm.generate(prompts=prompts, sampling_params=SHORT)] == [single.outputs]
    with pytest.raises(TypeError, match="another name for inputs"):
        llm.generate("Hi", prompts="Hi")


@pytest.mark.parametrize("name", ["logprobs", "prompt_logprobs"])
@pytest.mark.parametrize(("switch", "count"), [(True, 1), (False, None)])
def test_logprobs_may_be_a_switch(llm, name, switch, count):
    switched, counted = llm.generate(["Hi", "Hi"], [SamplingParams(**{name: each}) for each in (switch, count)])
    assert switched.outputs == counted.outputs
    assert bool(getattr(switched.outputs[0], name)) is switch


def test_a_result_has_vllms_fields(llm):
    llm.generate("Hi!", SHORT)
    result = llm.generate("Hi!", SamplingParams(max_tokens=1, logprobs=0, logit_bias={tiny.END: 100}))
    assert (result.prompt_logprobs, result.num_cached_tokens) == (None, 2)
    assert result.outputs[0].logprobs[0][tiny.END].decoded_token == "<|end|>"
    scored = pickle.loads(pickle.dumps(llm.generate("Hi!", SamplingParams(prompt_logprobs=0))))
    first, *others = zip(scored.prompt_token_ids, scored.prompt_logprobs, strict=True)
    assert (first[1], [logprobs[token].decoded_token for token, logprobs in others]) == (None, ["i", "!"])


def test_structured_outputs_is_guided_decoding(llm):
    choice = StructuredOutputsParams(choice=["yes"])
    (answer,) = llm.chat(HI, SamplingParams(structured_outputs=choice, logit_bias={tiny.OTHER_END: 100}))
    assert (answer.outputs[0].text, answer.outputs[0].token_ids[-1]) == ("yes", tiny.OTHER_END)
    with pytest.raises(RequestError, match="another name for guided_decoding"):
        llm.generate("Hi", SamplingParams(structured_outputs=choice, guided_decoding=choice))


def test_a_chat_thinks_as_the_options_say_unless_it_says_otherwise(llm):
    template = "{{ enable_thinking }} {{ reasoning_effort }}"
    defaults = {"enable_thinking": False, "reasoning_effort": "low"}
    chats = ChatPrompts(llm._runtime, split_chat_options({"default_chat_template_kwargs": defaults})[0])
    assert chats.prompt(HI, {"chat_template": template}) == "False low"
    own = {"enable_thinking": True, "reasoning_effort": "high"}
    assert chats.prompt(HI, {"chat_template": template, "chat_template_kwargs": own}) == "True high"


def test_sleep_takes_vllms_level(llm):
    with pytest.raises(RequestError, match="level must be 1 or 2"):
        llm.sleep(level=0)


def test_only_a_chat_ends_with_its_templates_turn(llm, capsys):
    params = SamplingParams(**ENDS_ITS_TURN)
    (answer,) = llm.chat(HI, params)
    output = answer.outputs[0]
    assert (output.token_ids, output.finish_reason, output.stop_reason) == ([tiny.OTHER_END], "stop", None)
    assert llm.generate(answer.prompt, params).outputs[0].length == 4
    assert llm.chat(HI, SamplingParams(**ENDS_ITS_TURN, ignore_eos=True))[0].outputs[0].length == 4
    assert llm.chat(HI, params, chat_template=tiny.TEMPLATE)[0].outputs[0].length == 4
    Conversation(llm._engine, ChatConfig(), params, False, None).answer("Hi")
    assert "; 1 generated]" in capsys.readouterr().err


async def test_a_chat_over_http_ends_with_its_turn_too(fine_tune):
    async with served(fine_tune) as server:
        reply = (await server.http.post("/v1/chat/completions", json={"messages": HI, **ENDS_ITS_TURN})).json()
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("stop", 1)


@pytest.mark.parametrize(
    ("after_a_message", "end"),
    [
        ("<|im_end|>\n", "<|im_end|>"),
        (" <|stop|>\n<|end|>", "<|stop|>"),  # the turn's end, and then the text's
        ("\n\n### <|stop|>", None),
        ("</answer>", "</answer>"),  # a token that was added without being marked as special
        ("</answer><|stop|>", None),
        ("<|end|>{# <|channel|> <|message|> #}", None),  # there, it also ends a thought
        ("{{ raise_exception('no') }}", None),
    ],
)
def test_the_end_of_a_turn_is_the_token_that_follows_an_answer(after_a_message, end):
    wrapped = tiny.byte_tokenizer()
    wrapped.add_tokens([AddedToken("<|im_end|>", special=True), AddedToken("</answer>", special=False)])
    template = "{% for m in messages %}{{ m.content }}" + after_a_message + "{% endfor %}"
    assert find_turn_end(Tokenizer(wrapped, template)) == (end and wrapped.convert_tokens_to_ids(end))
