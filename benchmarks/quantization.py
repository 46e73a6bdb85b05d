"""What quantised weights cost in perplexity: `--quantization int8` and `int4`, beside 4-bit GGUF files."""

import argparse
from collections.abc import Callable

import llama_cpp
from perplexity import perplexity


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a SmolLM2 on the hub")
    model = parser.parse_args().model
    quantised: dict[str, Callable[[], float]] = {
        "`--quantization int8`": lambda: perplexity(model, quantization="int8"),
        "`--quantization int4`": lambda: perplexity(model, quantization="int4"),
        "GGUF Q4_K_M": lambda: perplexity(str(llama_cpp.gguf_file(model, "Q4_K_M")), original=model),
        "GGUF Q4_0": lambda: perplexity(str(llama_cpp.gguf_file(model, "Q4_0")), original=model),
    }
    plain = perplexity(model)
    print(f"{model}\n\n| Weights | Perplexity |\n| --- | --- |\n| As published | {plain:.2f} |", flush=True)
    for name, measure in quantised.items():
        result = measure()
        print(f"| {name} | {result:.2f} ({result / plain - 1:+.1%}) |", flush=True)


if __name__ == "__main__":
    main()
