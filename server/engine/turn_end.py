"""The token with which a chat template ends the assistant's turn.

A fine-tune learns to write it, but often keeps its base model's list of end tokens, which lacks it.
"""

from ...protocol.errors import EngineError
from ...protocol.formats import detect_format
from .tokenizer import Tokenizer

ANSWER = "probe_answer"
CHAT = [{"role": "user", "content": "probe_question"}, {"role": "assistant", "content": ANSWER}]


def find_turn_end(tokenizer: Tokenizer, template: str | None = None) -> int | None:
    """`template` is a request's. Without one, the tokenizer's is used."""
    try:
        rendered = tokenizer.render_chat(CHAT, add_generation_prompt=False, chat_template=template)
    except EngineError:
        return None
    after = rendered.partition(ANSWER)[2].strip()
    # A marker can stand within a reply, as gpt-oss's `<|end|>` does after a thought.
    markers = detect_format(template or tokenizer.chat_template or "").markers
    candidates = {
        token.content: token_id
        for token_id, token in tokenizer.added_tokens().items()
        if (after.startswith(token.content) if token.special else after == token.content)
        and token.content not in markers
    }
    return candidates[max(candidates, key=len)] if candidates else None
