"""Drafters that are always right, always wrong, or right at random.

One that stands for a model keeps its entries in the pool. No output depends on them, so it checks them itself.
"""

from .scenario import VOCAB


def guess(temper, truth, count, rng):
    """`truth` is what the plain run generates from here on. Beyond its end, anything will do."""
    truth = [*truth[:count], *rng.choices(range(VOCAB), k=count)][:count]
    if temper == "random":
        return [token if rng.random() < 0.7 else rng.randrange(VOCAB) for token in truth][: rng.randint(0, 2 * count)]
    return truth if temper == "right" else [(token + 1) % VOCAB for token in truth]


def entry(state, token):
    """What a drafter keeps at a position, made from the target's state before it and from its own token."""
    return hash((state, token))
