"""Text written under a real grammar back end, without a model."""

from actors_engine.actors.grammar.loading import load_backend
from actors_engine.actors.output.token_bytes import TokenDecoder
from actors_engine.protocol.formats import MARKERS
from actors_engine.protocol.messages import grammar as g

from . import tiny


class Writer:
    """Writes under a grammar, on a vocabulary whose markers are special and whose other tokens cross boundaries."""

    def __init__(self, backend):
        tokenizer = tiny.sentencepiece_tokenizer()
        tokenizer.add_tokens(['"}}\n', '":', ' {"', ">\n", "k>x", "get_", "\n\n", '{"name'])
        tokenizer.add_special_tokens(["</s>", "<other>", *MARKERS])
        self.end = tokenizer.token_to_id("</s>")
        size = tokenizer.get_vocab_size()
        self.vocabulary = g.Vocabulary(tokenizer.to_str(), size, (self.end,))
        self.backend = load_backend(g.StartWorker(1, backend, self.vocabulary))
        self.spelled = [TokenDecoder(tokenizer).token_bytes(token, True) for token in range(size)]

    def write(self, grammar, choose):
        """`choose` gets the text so far and the allowed tokens. Returns the tokens, and whether it may end there."""
        matcher = self.backend.load(self.backend.compile(grammar)).copy()
        tokens = []
        while True:
            bits = int.from_bytes(matcher.allowed(), "little")
            may_end = matcher.is_complete()
            allowed = [token for token, data in enumerate(self.spelled) if bits >> token & 1 and token != self.end]
            if (token := choose(self.text(tokens), allowed + [self.end] * may_end)) in (None, self.end):
                return tokens, may_end
            tokens.append(token)
            matcher.consume(token)

    def text(self, tokens):
        return b"".join(self.spelled[token] for token in tokens)

    def accepts(self, grammar, text):
        def longest(so_far, allowed):
            fitting = [t for t in allowed if self.spelled[t] and text.encode().startswith(so_far + self.spelled[t])]
            return max(fitting, key=lambda token: len(self.spelled[token]), default=None)

        self.tokens, may_end = self.write(grammar, longest)
        return may_end and self.text(self.tokens) == text.encode()
