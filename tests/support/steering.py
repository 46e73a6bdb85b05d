"""Prompts and parameters that take a drafter down one path, whatever the weights have turned out to be."""

import random
from functools import cache
from typing import NamedTuple

import torch

from actors_engine import SamplingParams
from actors_engine.gpu.drafters.ngram import continuation

from .trained import END_THINK, THINK, TOKENIZER, WORDS

LETTERS = sorted(set(TOKENIZER.encode("".join(WORDS))))
CANDIDATES = 1000
CANDIDATE_LENGTH = 10  # within the narrowest window of a test that also needs a near miss


def repeating(letter, max_tokens, **more):
    """The output is this letter over and over. Drafters see the bias too, so their drafts are accepted."""
    (token,) = TOKENIZER.encode(letter)
    return SamplingParams(max_tokens=max_tokens, logit_bias={token: 100}, **more)


class FirstDrafts(NamedTuple):
    """Of many random prompts, with greedy decoding."""

    prompts: torch.Tensor
    rejection_margins: torch.Tensor  # in logits; if it is positive, the first draft is rejected
    logprobs: torch.Tensor  # the model's, where that draft stands
    drafted: torch.Tensor  # the draft's logprob


@cache
def clear_miss(family, kind, undrafted=1):
    """A prompt whose first draft is rejected, by so wide a margin that even weights of four bits agree."""
    drafts = _first_drafts(family, kind, LETTERS[0], END_THINK, undrafted)
    return _widest(drafts.prompts, drafts.rejection_margins)


@cache
def near_miss(family, kind, top_k=10, delta=0.6, begin=THINK, end=END_THINK, undrafted=1):
    """A thought whose first draft, with greedy decoding, is rejected unless this relaxed rule is on."""
    prompts, rejection_margins, logprobs, drafted = _first_drafts(family, kind, begin, end, undrafted)
    ranked = logprobs.topk(top_k + 1).values
    conditions = [rejection_margins, drafted - ranked[:, top_k], (drafted.exp() + delta).log() - ranked[:, 0]]
    return _widest(prompts, torch.stack(conditions).amin(0))


@torch.no_grad()
def _first_drafts(family, kind, begin, end, undrafted):
    """`undrafted` tokens come before a draft: a server that takes a request over has none for its first step either."""
    rng = random.Random(0)
    letters = [token for token in LETTERS if token != end]
    prompts = texts = torch.tensor([[begin, *rng.choices(letters, k=CANDIDATE_LENGTH)] for _ in range(CANDIDATES)])
    conditions = []
    for _ in range(undrafted):
        tokens, lead = _best(family.next_logits(texts))
        texts = torch.cat([texts, tokens[:, None]], dim=1)
        conditions += [lead, torch.where(tokens == end, 0, torch.inf)]
    drafts, draft_lead = _ngram_drafts(texts) if kind == "NGram" else _best(family.first_draft_logits(kind, texts))
    logprobs = family.next_logits(texts).log_softmax(-1)
    drafted = logprobs.gather(1, drafts[:, None])[:, 0]
    conditions += [draft_lead, logprobs.amax(1) - drafted]
    return FirstDrafts(prompts, torch.stack(conditions).amin(0), logprobs, drafted)


def _widest(prompts, margins):
    """The prompt that meets every condition by the widest margin, so that rounding cannot tip it."""
    assert margins.max() > 0.01, "no prompt meets the conditions"
    return prompts[margins.argmax()].tolist()


def _best(logits):
    """Each row's best token, and its lead over the next."""
    values, tokens = logits.topk(2)
    return tokens[:, 0], values[:, 0] - values[:, 1]


def _ngram_drafts(texts):
    """As `_best` gives them. A text that has no draft has no lead."""
    guesses = [continuation("".join(map(chr, text)), most=1, longest=8) for text in texts.tolist()]
    drafts = torch.tensor([ord(guess) if guess else 0 for guess in guesses])
    return drafts, torch.tensor([torch.inf if guess else 0 for guess in guesses])
