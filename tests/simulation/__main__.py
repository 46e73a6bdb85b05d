"""`make simulate SEED=n` replays one seed; `make soak` runs new ones on every core."""

import argparse
import itertools
import multiprocessing
import os
import time
from collections import Counter

import msgspec

from actors_engine.protocol.marks import Mark

from .seeds import draw, features_of, simulate


def legible(value):
    """Without the fields that hold their defaults, and with long lists cut short."""
    if isinstance(value, msgspec.Struct):
        shown = [
            f"{field.name}={legible(getattr(value, field.name))}"
            for field in msgspec.structs.fields(value)
            if getattr(value, field.name) not in (field.default, ())
            and field.name not in ("model", "config", "logprobs")
        ]
        return f"{type(value).__name__}({' '.join(shown)})"
    if isinstance(value, tuple | list):
        if len(value) > 8 and not isinstance(value[0], msgspec.Struct):
            return f"[{' '.join(map(legible, value[:3]))} ... {len(value)} in all]"
        return f"[{' '.join(map(legible, value))}]"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def replay(seed):
    scenario = draw(seed)
    print("features:", ", ".join(feature.name.lower() for feature in features_of(seed)) or "none")
    print(legible(scenario.config), legible(scenario.layout), legible(scenario.routing or ""), sep="\n")
    messages, marks = simulate(seed, lambda now, to, message: print(f"{now:10.4f} {to:>12} <- {legible(message)}"))
    print(f"seed {seed} passed: {messages} messages; marks: {', '.join(sorted(marks)) or 'none'}")


def hunt(first, stride, until):
    messages = 0
    marks = Counter()
    failures = []
    for seeds, seed in enumerate(itertools.count(first, stride)):
        if time.time() > until or len(failures) == 10:
            return seeds, messages, marks, failures
        try:
            count, reached = simulate(seed)
            messages = messages + count
            marks = marks + reached
        except Exception as error:
            failures.append(f"seed {seed}: {error!r}")
    return None


def soak(minutes, first):
    cores = os.cpu_count()
    until = time.time() + 60 * minutes
    with multiprocessing.Pool(cores) as pool:
        results = pool.starmap(hunt, [(first + core, cores, until) for core in range(cores)])
    seeds, messages, marks, failures = (sum(column[1:], column[0]) for column in zip(*results, strict=True))
    print(f"{seeds:,} seeds from {first} on {cores} cores, {messages:,} messages, {len(failures)} failed")
    for mark in Mark:
        print(f"{marks[mark]:12,} {mark}")
    raise SystemExit("\n".join(failures) or None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("replay").add_argument("seed", type=int)
    soaking = commands.add_parser("soak")
    soaking.add_argument("--minutes", type=float, default=30)
    soaking.add_argument("--first", type=int, default=int(time.time()) * 1000)
    arguments = parser.parse_args()
    replay(arguments.seed) if arguments.command == "replay" else soak(arguments.minutes, arguments.first)
