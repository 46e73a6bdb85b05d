"""Puts together the back end that a grammar worker uses."""

from tokenizers import Tokenizer

from ...protocol.messages.grammar import StartWorker
from ..output.token_bytes import TokenDecoder
from .backend import Backend
from .llguidance_backend import LlGuidance
from .reply_backend import ReplyBackend
from .token_masks import TokenMasks
from .validation import ValidatingBackend


def load_backend(start: StartWorker) -> Backend:
    tokenizer = Tokenizer.from_str(start.vocabulary.tokenizer)
    ends = start.vocabulary.end_tokens
    decoder = TokenDecoder(tokenizer)
    # Special tokens stand for no text, and are never allowed. Other added tokens are text like any.
    tokens = [decoder.token_bytes(token, True) for token in range(start.vocabulary.size)]
    default = LlGuidance(tokens, ends, tokenizer)
    chosen: Backend = default
    if start.backend == "xgrammar":
        from .xgrammar_backend import XGrammar  # it is optional, and imports torch

        chosen = XGrammar(tokens, ends)
    return ReplyBackend(ValidatingBackend(chosen, decoder), default, TokenMasks(tokens))
