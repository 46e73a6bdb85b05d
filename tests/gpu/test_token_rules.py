"""Bad words of several tokens and allowed tokens, from a request to the sampler."""

import re

import pytest

from actors_engine import GuidedDecodingParams, RequestError, SamplingParams
from actors_engine.server.engine.token_rules import TokenRules
from actors_engine.server.engine.tokenizer import Tokenizer
from support import tiny
from support.grammar_workers import IN_PROCESS
from support.local import PLAINEST, generate, local_llm

encode = tiny.byte_tokenizer().encode
A, B, C, SPACE = encode("abc ")
LETTERS = {A: 100, B: 80, C: 60}  # whatever the weights, each is preferred to the next


@pytest.fixture(scope="module")
def llm(checkpoint):
    with local_llm(checkpoint()) as llm:
        yield llm


@pytest.mark.parametrize(
    ("rules", "text"),
    [
        ({}, "aaaaaaaa"),
        ({"bad_words": ["aaa"]}, "aabaabaa"),  # the prompt's letters do not count
        ({"bad_words": ["aa", "bab"]}, "abacabac"),
        ({"bad": "aa"}, "abababab"),
        ({"bad": " a", "bad_token_ids": [B]}, "aaaaaaaa"),
        ({"bad_words": [" a"]}, "bbbbbbbb"),
        ({"allowed_token_ids": [C, B]}, "bbbbbbbb"),
        ({"allowed_token_ids": [C, B], "bad_words": ["bbb"]}, "bbcbbcbb"),
    ],
)
def test_the_best_token_that_the_rules_leave_is_taken(llm, rules, text):
    assert llm.generate("aa", SamplingParams(max_tokens=8, logit_bias=LETTERS, **rules)).outputs[0].text == text


def test_beams_keep_to_the_rules(llm):
    rules = {"allowed_token_ids": [A, B], "bad_words": ["aa", "bb"]}
    beams = llm.generate("aa", SamplingParams(max_tokens=4, use_beam_search=True, n=2, **rules)).outputs
    assert {beam.text for beam in beams} == {"abab", "baba"}


def test_a_bad_word_is_also_banned_with_a_space_before_it():
    rules = TokenRules(Tokenizer(tiny.byte_tokenizer()), tiny.VOCAB, lambda ids, _: list(ids))
    assert rules.for_sampling(SamplingParams(bad_words=["ab"]))["bad_words"] == ((A, B), (SPACE, A, B))


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ({"bad_words": [" "]}, "bad_words holds an empty word"),
        ({"bad_words": [f"{number:03}" for number in range(257)]}, "514 spellings"),
        ({"bad": ["a" * 1024, "b" * 1024, "cc"]}, "2050 tokens"),
        ({"allowed_token_ids": []}, "must hold a token"),
        ({"allowed_token_ids": [A], "bad": "a"}, "must hold a token that is not banned"),
        ({"allowed_token_ids": [tiny.VOCAB]}, "allowed_token_ids holds the token id"),
    ],
)
def test_rules_that_cannot_hold_are_refused(llm, rules, cause):
    with pytest.raises(RequestError, match=cause):
        llm.generate("a", SamplingParams(**rules))


def test_drafts_grammars_and_neighbours_change_no_bit(checkpoint):
    def job(**rules):
        style = {"temperature": 30.0, "seed": 1, "logprobs": 1, "max_tokens": 40}
        return "abcabcaabbcc", SamplingParams(**style | rules)

    rules = {"allowed_token_ids": [A, B, C], "bad_words": ["aa", "bcb", "cabc"]}
    jobs = [
        job(**rules),
        job(**rules, guided_decoding=GuidedDecodingParams(regex="[a-z]{30}!")),
        job(bad_words=["aaaa"], logit_bias=LETTERS, temperature=0),
        job(),
    ]
    hosts = {"hosts": IN_PROCESS}
    plain = generate(checkpoint(), jobs, in_turn=True, **PLAINEST, **hosts)
    drafts = {"decoding_type": "NGram", "max_draft_len": 3}
    busy = generate(checkpoint(), jobs, speculative_config=drafts, max_num_tokens=16, num_threads=1, **hosts)
    assert busy.outputs == plain.outputs
    assert len({delta.sequence for delta in busy.deltas if delta.accepted}) >= 3
    free, guided, steered, _ = (choices[0].text for choices in busy.outputs)
    assert re.fullmatch("[abc]{40}", free) and steered == "aaab" * 10
    assert re.fullmatch("[abc]{30}!", guided)  # where it leaves no allowed token, the grammar wins
    assert not re.search("|".join(rules["bad_words"]), f"{free} {guided}")
