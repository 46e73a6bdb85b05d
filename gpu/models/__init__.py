"""Models: short descriptions of a forward pass in terms of the kernels' operations. They never branch on data."""

from .llama import Llama

FAMILIES = {"llama": Llama, "mistral": Llama, "qwen2": Llama, "qwen3": Llama}
