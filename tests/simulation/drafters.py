"""Drafters that are always right, always wrong, or right at random.

One that stands for a model keeps its entries in the pool. No output depends on them, so it checks them itself.
"""

from .scenario import VOCAB


def guess(draft_accuracy, expected, count, rng):
    """`expected` is what the plain run generates from here on. Beyond its end, anything will do."""
    expected = [*expected[:count], *rng.choices(range(VOCAB), k=count)][:count]
    if draft_accuracy == "random":
        return [token if rng.random() < 0.7 else rng.randrange(VOCAB) for token in expected][
            : rng.randint(0, 2 * count)
        ]
    return expected if draft_accuracy == "right" else [(token + 1) % VOCAB for token in expected]


def entry(state, token):
    """What a drafter keeps at a position, made from the target's state before it and from the token there."""
    return hash((state, token))
