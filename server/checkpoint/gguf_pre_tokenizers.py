"""How byte-level vocabularies split a text into words. A GGUF file gives only the name of its way."""

from typing import Any, NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces that the one before it has left
    ignore_merges: bool = False  # a piece that is a token is taken whole
    adds_bos: bool = False  # if the file does not say


CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
WORD_START = r"[^\r\n\p{L}\p{N}]?"
SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
SPACES = r"\s+(?!\S)|\s+"
LINE_ENDS = r"\s*[\r\n]+"
DIGIT = r"\p{N}"
THREE_DIGITS = r"\p{N}{1,3}"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _any_of(*patterns: str) -> str:
    return "|".join(patterns)


def _whole_words(number: str) -> str:
    return _any_of(f"(?i:{CONTRACTION})", WORD_START + r"\p{L}+", number, SYMBOLS + r"[\r\n]*", LINE_ENDS, SPACES)


def _word_up_to_a_capital(upper: str, lower: str, ending: str) -> str:
    return _any_of(f"{WORD_START}{upper}*{lower}+{ending}", f"{WORD_START}{upper}+{lower}*{ending}")


def _words_split_at_capitals(number: str, ending: str = "") -> str:
    return _any_of(_word_up_to_a_capital(UPPER, LOWER, ending), number, SYMBOLS + r"[\r\n/]*", LINE_ENDS, SPACES)


def _without_han(characters: str) -> str:
    return rf"[{characters}&&\P{{Han}}]"


GPT2 = _any_of(CONTRACTION, r" ?\p{L}+", r" ?\p{N}+", SYMBOLS, SPACES)
# As Qwen2's, but combining marks stay with their letters.
QWEN35 = _any_of(
    f"(?i:{CONTRACTION})", WORD_START + r"[\p{L}\p{M}]+", DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", LINE_ENDS, SPACES
)
DEEPSEEK_V3 = (
    THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    _any_of(
        r"[!-/:-@\[-`{-~][A-Za-z]+",
        r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
        r" ?[\p{P}\p{S}]+[\r\n]*",
        LINE_ENDS,
        SPACES,
    ),
)
DEEPSEEK_CODER = r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", DIGIT
KIMI = _any_of(
    r"\p{Han}+",
    _word_up_to_a_capital(_without_han(UPPER), _without_han(LOWER), f"(?i:{CONTRACTION})?"),
    THREE_DIGITS,
    SYMBOLS + r"[\r\n]*",
    LINE_ENDS,
    SPACES,
)

_NAMES = {
    ("gpt-2", "mpt", "olmo", "gigachat", "mellum", "trillion", "a.x-4.0"): PreTokenizer((GPT2,)),
    ("smollm", "starcoder", "refact", "command-r", "minerva-7b"): PreTokenizer((DIGIT, GPT2)),
    ("llama-bpe", "llama3", "llama-v3", "falcon3", "midm-2.0", "lfm2"): PreTokenizer(
        (_whole_words(THREE_DIGITS),), ignore_merges=True, adds_bos=True
    ),
    ("smaug-bpe", "dbrx"): PreTokenizer((_whole_words(THREE_DIGITS),)),
    ("glm4",): PreTokenizer((_whole_words(THREE_DIGITS),), ignore_merges=True),
    ("qwen2", "deepseek-r1-qwen", "megrez"): PreTokenizer((_whole_words(DIGIT),)),
    ("qwen35",): PreTokenizer((QWEN35,)),
    ("tekken", "pixtral"): PreTokenizer((_words_split_at_capitals(DIGIT),), ignore_merges=True, adds_bos=True),
    ("gpt-4o", "kanana2", "minimax-m2"): PreTokenizer(
        (_words_split_at_capitals(THREE_DIGITS, f"(?i:{CONTRACTION})?"),)
    ),
    ("deepseek-v3",): PreTokenizer(DEEPSEEK_V3),
    ("kimi-k2",): PreTokenizer((KIMI,), ignore_merges=True),
    ("deepseek-coder",): PreTokenizer(DEEPSEEK_CODER),
}
# By the value of tokenizer.ggml.pre.
PRE_TOKENIZERS = {name: pre_tokenizer for names, pre_tokenizer in _NAMES.items() for name in names}


def byte_level_backend(vocabulary: dict[str, int], merges: list[tuple[str, str]], pre_tokenizer: PreTokenizer) -> Any:
    """Returns a tokenizer of the tokenizers library."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    backend = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=pre_tokenizer.ignore_merges))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre_tokenizer.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend
