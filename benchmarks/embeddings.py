"""Embeds 1,000 texts of mixed lengths: our server through the openai client, and sentence-transformers directly.

    python benchmarks/embeddings.py

sentence-transformers gets an environment of its own, and a process in which nothing else runs. It is given all the
texts in one call, so that it can sort them by length. The two take turns, and each one's best round counts.
"""

import argparse
import json
import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import openai
from llama_cpp import HOME
from servers import engine_command, running

PEER = "torch==2.13.0", "sentence-transformers==6.3.0"
# Queries, sentences, paragraphs and chunks of documents: the range of their words, and their share of the texts.
LENGTHS = {(3, 12): 0.25, (12, 40): 0.35, (40, 100): 0.25, (100, 180): 0.15}
WORKER = """
import json, sys, time
from sentence_transformers import SentenceTransformer
model = SentenceTransformer(sys.argv[1], device="cpu")
for line in sys.stdin:
    texts = json.loads(line)
    began = time.perf_counter()
    vectors = model.encode(texts)
    print(json.dumps([time.perf_counter() - began, vectors.tolist()]), flush=True)
"""


def mixed_texts(count: int) -> list[str]:
    """Passages of the licence, which is English that never changes."""
    words = (Path(__file__).parents[1] / "LICENSE").read_text().split()
    rng = random.Random(0)
    lengths = [rng.randrange(*bounds) for bounds in rng.choices(list(LENGTHS), list(LENGTHS.values()), k=count)]
    starts = [rng.randrange(len(words) - length) for length in lengths]
    return [" ".join(words[start : start + length]) for start, length in zip(starts, lengths, strict=True)]


def peer_python() -> Path:
    environment = HOME / "sentence-transformers"
    if not (environment / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        subprocess.run([environment / "bin/pip", "install", "--quiet", *PEER], check=True)
        (environment / "installed").touch()
    return environment / "bin/python"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--texts", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--python", help="an interpreter that has sentence-transformers already")
    arguments, server_flags = parser.parse_known_args()
    texts = mixed_texts(arguments.texts)

    command = [arguments.python or peer_python(), "-P", "-c", WORKER, arguments.model]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer,
        running(lambda port: engine_command(arguments.model, port, *server_flags)) as port,
    ):
        assert peer.stdin and peer.stdout
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
        ours = []
        theirs = []
        for batch in [texts[:32], *[texts] * arguments.rounds]:  # the first warms both up
            print(json.dumps(batch), file=peer.stdin, flush=True)
            seconds, expected = json.loads(peer.stdout.readline())
            theirs.append(seconds)
            began = time.perf_counter()
            reply = client.embeddings.create(model="", input=batch, extra_body={"truncate_prompt_tokens": -1})
            ours.append(time.perf_counter() - began)

    difference = np.abs(np.array([entry.embedding for entry in reply.data]) - expected).max()
    print(f"{len(texts)} texts, {reply.usage.prompt_tokens} tokens; the vectors differ by at most {difference:.1e}")
    for name, rounds in (("actors-engine, over HTTP", ours[1:]), ("sentence-transformers", theirs[1:])):
        print(f"{name:26} {len(texts) / min(rounds):6.1f} texts/s  ({', '.join(f'{s:.2f} s' for s in rounds)})")
    print(f"ratio {min(theirs[1:]) / min(ours[1:]):.2f}")


if __name__ == "__main__":
    main()
