"""Activation functions, by the names that transformers' configs give them."""

from collections.abc import Mapping
from typing import TypeVar

from ...protocol.errors import ConfigError
from ..kernels.options import Activation, PlainActivation

Kind = TypeVar("Kind", Activation, PlainActivation)

GATED = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "gelu_new": Activation.GELU_TANH,
}
PLAIN = {
    "gelu": PlainActivation.GELU,
    "gelu_pytorch_tanh": PlainActivation.GELU_TANH,
    "gelu_new": PlainActivation.GELU_TANH,
    "silu": PlainActivation.SILU,
    "swish": PlainActivation.SILU,
    "relu": PlainActivation.RELU,
    "relu2": PlainActivation.RELU_SQUARED,
}


def parse_activation(name: str) -> Activation:
    """For a gate."""
    return _look_up(name, GATED)


def parse_plain_activation(name: str) -> PlainActivation:
    return _look_up(name, PLAIN)


def _look_up(name: str, known: Mapping[str, Kind]) -> Kind:
    if name not in known:
        raise ConfigError(f"the activation {name!r} is not supported; use a model with {', '.join(known)}")
    return known[name]
