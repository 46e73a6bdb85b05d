"""Scenarios with images. Prompts of the same tokens have them in the same places, but not always the same ones."""

import random

from msgspec import structs

from actors_engine.protocol.messages import ImageSpan, ImageTile

IMAGE_TOKEN = 1


def as_read(prompt, tokens=None):
    """What the fake model reads at each position of the prompt, or of these tokens that begin with it."""
    read = prompt.tokens if tokens is None else tokens
    for span in prompt.images:
        pixels = [hash((*span.tile.pixels, at)) % 2**20 for at in range(len(span.tile))]
        read = [*read[: span.start], *pixels, *read[span.end :]]
    return read


def with_images(scenario):
    rng = random.Random(f"images {scenario.seed}")
    places = []
    start = rng.randrange(4)
    for _ in range(3):
        places.append((start, length := rng.choice([1, 2, 3, 9])))
        start += length + rng.choice([0, 1, 5])
    for client in scenario.clients:
        prompt = client.submits[0].prompt
        tokens = list(prompt.tokens)
        spans = []
        for start, length in places:
            if start + length > len(prompt):
                break
            tokens[start : start + length] = [IMAGE_TOKEN] * length
            if rng.random() < 0.9:  # or else the tokens are only text
                pixels = bytes([rng.choice([0, 0, 1]), length])
                spans.append(ImageSpan(start, ImageTile(pixels, 1, length, pixels)))
        prompt = structs.replace(prompt, tokens=tuple(tokens), images=tuple(spans))
        client.submits = [structs.replace(submit, prompt=prompt) for submit in client.submits]
    return scenario
