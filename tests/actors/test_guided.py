"""Guided decoding, with real grammar workers and both back ends."""

import json
import random
import re
import signal

import jsonschema
import pytest

from actors_engine import LLM, GuidedDecodingParams, KvCacheConfig, RequestError, SamplingParams
from actors_engine.protocol.marks import Mark
from support import SMOLLM, schemas, tiny
from support.processes import worker_of

PERSON = schemas.Person.model_json_schema()
PROMPT = "Invent a person, and describe them as JSON, with their name, their age and whether they are an adult:\n"
IDS = tiny.byte_tokenizer().convert_tokens_to_ids
# A random model would hardly ever close a string or a list by itself.
CLOSING = {IDS('"'): 5.0, IDS("}"): 4.0, IDS("]"): 4.0, IDS(","): 3.0, IDS("Ġ"): -3.0, tiny.END: 5.0}


@pytest.fixture(scope="module", params=["llguidance", "xgrammar"])
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def llm(checkpoint, backend):
    options = {"kv_cache_config": KvCacheConfig(max_tokens=2048, tokens_per_block=8), "max_num_tokens": 64}
    with LLM(checkpoint(), guided_decoding_backend=backend, num_threads=1, **options) as llm:
        yield llm


def guided(seed=0, sampling=None, **constraint):
    fields = {"max_tokens": 600, "temperature": 1, "seed": seed, "logit_bias": CLOSING} | (sampling or {})
    return SamplingParams(**fields, guided_decoding=GuidedDecodingParams(**constraint))


def choices(llm, sampling=None, n=8, **constraint):
    return llm.generate("Hi", guided(sampling={"n": n} | (sampling or {}), **constraint)).outputs


@pytest.mark.parametrize(
    "name", [pytest.param("xgrammar", marks=pytest.mark.slow), pytest.param("llguidance", marks=pytest.mark.soak)]
)
def test_a_schema_is_followed_on_a_cold_partly_warm_or_warm_cache(name):
    cache = KvCacheConfig(enable_block_reuse=True)
    params = SamplingParams(max_tokens=120, logprobs=1, guided_decoding=GuidedDecodingParams(json=json.dumps(PERSON)))
    with LLM(model=SMOLLM, tokenizer=SMOLLM, guided_decoding_backend=name, kv_cache_config=cache, num_threads=1) as llm:
        results = []
        for salt, sent_free in (("cold", "Hi"), ("partly warm", PROMPT[:40]), ("warm", PROMPT)):
            llm.generate(sent_free, SamplingParams(max_tokens=4), cache_salt=salt)
            results.append(llm.generate(PROMPT, params, cache_salt=salt))
    cold, partly, warm = results
    assert 0 == cold.cached_tokens < partly.cached_tokens < warm.cached_tokens == len(warm.prompt_token_ids) - 1
    assert cold.outputs == partly.outputs == warm.outputs
    assert cold.outputs[0].finish_reason == "stop"
    jsonschema.validate(json.loads(cold.outputs[0].text), PERSON)


@pytest.mark.parametrize("drawn", [8, pytest.param(260, marks=pytest.mark.soak)])
def test_outputs_that_stop_are_valid_for_many_schemas(llm, drawn):
    rng = random.Random(0)
    varied = [*schemas.as_libraries_write_them(), *(schemas.draw(rng) for _ in range(drawn))]
    pending = [llm.generate_async("Hi", guided(seed, {"n": 2}, json=schema)) for seed, schema in enumerate(varied)]
    for schema, result in zip(varied, pending, strict=True):
        try:
            outputs = result.result().outputs
            assert any(output.finish_reason == "stop" for output in outputs), schema
        except RequestError as error:
            # None of these schemas may be refused. But the back ends allow the 31st of February, and leading zeros in
            # an address, and the final check then ends that output.
            assert re.match("the grammar cannot go on: .* breaks the schema's format", str(error)), schema
            outputs = result.outputs
        for output in outputs:
            if output.finish_reason == "stop":
                jsonschema.validate(json.loads(output.text), schema)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"[0-9]{3}-(é|😀)+x"}, r"[0-9]{3}-(é|😀)+x"),
        ({"choice": ["yes", 'n"o\\', "ça\nva", "yes!"]}, r'yes|n"o\\|ça\nva|yes!'),
        (
            {"grammar": '\ufeff# sums\r\nroot ::= term ("+" term){1,3}\r\nterm ::= [1-9] | "(" [a-c] ")"\r\n'},
            r"([1-9]|\([a-c]\))(\+([1-9]|\([a-c]\))){1,3}",
        ),
        ({"json_object": True}, r"\{.*\}"),
        ({"json": schemas.Person}, r'\{\s*"name".*\}'),
    ],
    ids=["regex", "choice", "ebnf", "json_object", "pydantic"],
)
def test_each_kind_of_constraint(llm, constraint, pattern):
    texts = [output.text for output in choices(llm, **constraint) if output.finish_reason == "stop"]
    assert len(set(texts)) > 1
    assert all(re.fullmatch(pattern, text, re.DOTALL) for text in texts)


@pytest.mark.parametrize("spelling", ["structures", "format"])
def test_structural_tags_bind_only_what_follows_a_trigger(llm, spelling):
    tag, schema = {"begin": "@@f:", "end": ";"}, {"enum": [1, 22]}
    content = {"content": {"type": "json_schema", "json_schema": schema}}
    spelled = {
        "structures": {"structures": [tag | {"schema": schema}], "triggers": ["@@"]},
        "format": {"format": {"type": "triggered_tags", "triggers": ["@@"], "tags": [tag | content]}},
    }[spelling]
    eager = {"logit_bias": {IDS("@"): 5.0, tiny.END: 3.0}}
    texts = [
        output.text for output in choices(llm, eager, 16, structural_tag=spelled) if output.finish_reason == "stop"
    ]
    free = [re.sub(r"@@f:\s*(1|22)\s*;", "|", text) for text in texts]
    assert free != texts
    assert max(map(len, free)) > 5
    assert not any("@@" in text for text in free)


def test_the_grammar_governs_stop_tokens_and_outranks_min_tokens(llm):
    def ends(regex, **sampling):
        return {(output.text, output.finish_reason) for output in choices(llm, sampling, regex=regex)}

    eager = {tiny.END: 100, tiny.OTHER_END: 100, IDS("!"): 100}
    assert ends("a{3,9}", logit_bias=eager, stop_token_ids=[IDS("!")]) == {("aaa", "stop")}
    assert ends("a{3,9}", logit_bias=eager, min_tokens=5) == {("aaaaa", "stop")}
    assert ends("a{3,9}", logit_bias=eager, min_tokens=50) == {("a" * 9, "stop")}
    assert ends("a{3,9}", logit_bias=eager, ignore_eos=True) == {("a" * 9, "stop")}
    assert ends("a{3,9}", max_tokens=2) == {("aa", "length")}


def test_whitespace_is_bounded(llm):
    blank = {"logit_bias": dict.fromkeys(IDS(["Ġ", "Ċ"]), 100)}
    for output in choices(
        llm, blank, 2, json={"type": "array", "items": {"type": "null"}, "minItems": 2, "maxItems": 2}
    ):
        assert json.loads(output.text) == [None, None]


@pytest.mark.parametrize("bytes_", ["íłĢ", "àĢ", "À¯", "ôĲĢ"], ids=["surrogate", "overlong", "never valid", "too high"])
def test_the_output_is_valid_utf_8(llm, bytes_):
    pushed = {"logit_bias": dict.fromkeys(IDS(list(bytes_)), 20)}
    assert not any("\ufffd" in output.text for output in choices(llm, pushed, regex=".{6}"))


def test_a_bounded_string_holds_no_control_character(llm):
    bounded, pushed = {"type": "string", "minLength": 3, "maxLength": 3}, {IDS("ĉ"): 20, IDS("ā"): 20}
    assert {len(json.loads(output.text)) for output in choices(llm, {"logit_bias": pushed}, json=bounded)} == {3}
    tag = {"structures": [{"begin": "@", "schema": bounded, "end": ";"}], "triggers": ["@"]}
    (tagged,) = choices(
        llm,
        {"logit_bias": {IDS("ā"): 60, IDS("@"): 40}, "max_tokens": 60, "frequency_penalty": 2},
        1,
        structural_tag=tag,
    )
    assert len(json.loads(tagged.text.partition("@")[2].split(";")[0])) == 3


def test_an_object_gets_only_the_properties_that_it_lists(llm):
    chatty = {"logit_bias": CLOSING | {IDS(","): 30}}
    assert {tuple(json.loads(output.text)) for output in choices(llm, chatty, json=schemas.Cat)} == {("kind", "lives")}


def test_a_dead_end_is_an_error_for_that_request_alone(llm):
    neighbour = llm.generate_async("Hi", guided(regex="ab!c"))
    with pytest.raises(RequestError, match="the grammar cannot go on: it needs one of stop_token_ids"):
        llm.generate("Hi", guided(sampling={"stop_token_ids": [IDS("!")]}, regex="ab!c"))
    assert neighbour.result().outputs[0].text == "ab!c"


LONG = {
    "regex": "([a-m]{3}[0-9] ){40}",
    "sampling": {"logprobs": 2, "repetition_penalty": 1.2, "presence_penalty": 0.4},
}


def crowd(llm, count, meanwhile=lambda: None):
    streams = [llm.generate_async([seed] * 90, guided(seed, **LONG), streaming=True) for seed in range(count)]
    next(iter(streams[0]))
    meanwhile()
    return [stream.result().outputs for stream in streams]


def test_the_same_bits_alone_and_preempted_in_a_chunked_crowd(llm):
    marks = llm._runtime.system.marks
    together = crowd(llm, 16)
    assert (llm._runtime.system.marks - marks)[Mark.PREEMPTED]
    assert together[-3:] == [
        llm.generate([seed] * 90, guided(seed, **LONG), cache_salt="cold").outputs for seed in (13, 14, 15)
    ]


@pytest.mark.parametrize("backend", ["llguidance", pytest.param("xgrammar", marks=pytest.mark.soak)], indirect=True)
def test_killing_the_workers_mid_stream_changes_nothing(llm, caplog):
    def kill():
        for worker in workers:
            worker.kill()

    expected, marks = crowd(llm, 4), llm._runtime.system.marks
    workers = [worker_of(name) for name in ("grammar.matcher", "grammar.compiler")]
    assert crowd(llm, 4, kill) == expected
    reached = llm._runtime.system.marks - marks
    assert reached[Mark.GRAMMAR_WORKER_DIED] == 2
    assert reached[Mark.MASK_LATE]
    assert caplog.text.count("the grammar matcher was killed by signal 9") == 1
    assert caplog.text.count("the grammar compiler was killed by signal 9") == 1


def test_a_compile_that_hangs_holds_up_nobody_and_is_cut_off(llm):
    crowd(llm, 1)
    compiler = worker_of("grammar.compiler")
    slow = llm.generate_async("Hi", guided(choice=[f"{n} {n * n}" for n in range(40_000)]))
    while not (forks := compiler.children()):
        assert not slow.done
    forks[0].suspend()
    assert choices(llm, n=1, regex="new")[0].text == "new"
    assert crowd(llm, 1)[0][0].finish_reason == "stop"
    assert not slow.done
    forks[0].send_signal(signal.SIGALRM)  # as its own deadline does
    forks[0].resume()
    with pytest.raises(RequestError, match="takes more than 10 s"):
        slow.result()


def nested(depth):
    return {"type": "null"} if not depth else {"type": "array", "items": nested(depth - 1)}


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({"json": "{"}, "json cannot be read"),
        ({"json": [1]}, "must be an object"),
        ({"json": {"type": "bogus"}}, "bogus"),
        ({"json": {"type": "integer", "minimum": 5, "maximum": 1}}, "greater than maximum"),
        ({"json": {"type": "array", "uniqueItems": True}}, "keyword uniqueItems"),
        ({"json": {"properties": {"a": {"not": {}}}}}, "keyword not"),
        ({"json": {"x-guidance": {"lenient": True}}}, "keyword x-guidance"),
        ({"json": {"type": "string", "format": "colour"}}, "format.*colour"),
        ({"json": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "oneOf"),
        ({"json": {"oneOf": [{"type": "object", "properties": {n: {}}, "required": [n]} for n in "ab"]}}, "oneOf"),
        ({"json": {"$ref": "other.json"}}, "nothing is ever fetched"),
        ({"json": {"$ref": "#/$defs/a"}}, "points to nothing"),
        ({"json": {"$ref": "#"}}, "recurses without end"),
        ({"json": {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}}, "recurses without end"),
        ({"json": nested(101)}, "nested more than 100 deep"),
        ({"regex": "(a"}, "the regex cannot be used"),
        ({"regex": "a" * (2**20 + 1)}, "the limit is 1048576"),
        ({"regex": "\ud800"}, "regex cannot be read"),
        ({"grammar": 'root ::= "a" root'}, "rule root recurses without end"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": "root = 1"}, "cannot be read"),
        ({"choice": []}, "choice"),
        ({"structural_tag": {"triggers": []}}, "lacks 'structures'"),
        ({"regex": "a", "json_object": True}, "one constraint, but json_object and regex"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_grammar_is_refused_by_name(llm, constraint, message):
    with pytest.raises(RequestError, match=message):
        llm.generate("Hi", guided(**constraint))


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "number", "multipleOf": 0.5}, "multipleOf"),
        ({"type": "string", "pattern": "^a+$", "maxLength": 2}, "length and pattern"),
        ({"type": "string", "enum": ["a", 1]}, "type beside enum"),
        ({"type": "object", "required": ["a"]}, "required 'a'"),
        ({"allOf": [{"type": "integer"}, {"type": "integer", "minimum": 3}]}, "allOf"),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}], "minimum": 3}, "minimum beside anyOf"),
        ({"minimum": 3}, "minimum without a type"),
    ],
)
def test_what_only_llguidance_enforces_is_refused_by_xgrammar(llm, backend, schema, keyword):
    if backend == "xgrammar":
        with pytest.raises(RequestError, match=f"xgrammar would not enforce.*{keyword}"):
            choices(llm, json=schema)
    else:
        texts = [output.text for output in choices(llm, json=schema) if output.finish_reason == "stop"]
        assert texts
        for text in texts:
            jsonschema.validate(json.loads(text), schema)
