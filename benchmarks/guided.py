"""What guided decoding costs: 16 streams under a JSON schema beside 16 free ones, in turns."""

import statistics
import sys
import time

from actors_engine import LLM, GuidedDecodingParams, SamplingParams

STREAMS = 16
TOKENS = 128
ROUNDS = 9
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 60},
        "age": {"type": "integer"},
        "hobby": {"type": "string"},
    },
    "required": ["name", "age", "hobby"],
    "additionalProperties": False,
}
PEOPLE = {"type": "array", "items": PERSON, "minItems": 30}  # too long to end early


def tokens_per_second(llm: LLM, guided: GuidedDecodingParams | None) -> float:
    params = SamplingParams(max_tokens=TOKENS, ignore_eos=True, temperature=0.7, guided_decoding=guided)
    began = time.perf_counter()
    results = llm.generate([f"List {index} people as JSON:" for index in range(30, 30 + STREAMS)], params, False)
    assert all(result.outputs[0].length == TOKENS for result in results)
    return STREAMS * TOKENS / (time.perf_counter() - began)


for backend in sys.argv[1:] or ("llguidance", "xgrammar"):
    with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", guided_decoding_backend=backend) as llm:
        constraints = None, GuidedDecodingParams(json=PEOPLE)
        rounds = [[tokens_per_second(llm, guided) for guided in constraints] for _ in range(1 + ROUNDS)]
    free, guided = (statistics.median(column) for column in zip(*rounds[1:], strict=True))
    print(f"{backend}: free {free:.0f} tokens/s, guided {guided:.0f} tokens/s, ratio {guided / free:.3f}")
