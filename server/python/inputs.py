"""Telling one prompt from a list of them."""

from collections.abc import Mapping, Sequence
from typing import Any


def is_one_prompt(inputs: Any) -> bool:
    if isinstance(inputs, str | Mapping) or not hasattr(inputs, "__iter__"):
        return True
    if hasattr(inputs, "ndim"):  # numpy and torch
        return bool(inputs.ndim == 1) and not isinstance(next(iter(inputs), None), str)
    return (
        isinstance(inputs, Sequence)
        and len(inputs) > 0
        and hasattr(inputs[0], "__index__")
        and not hasattr(inputs[0], "__len__")
    )
