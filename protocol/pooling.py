"""How a model that does not generate turns a text into one vector: an embedding, or a logit for each class."""

from enum import StrEnum
from typing import Literal

from msgspec import Struct

from .errors import ConfigError

ScoreActivation = Literal["identity", "sigmoid", "softmax"]
Similarity = Literal["cosine", "dot", "euclidean", "manhattan"]


class PoolingMode(StrEnum):
    """Which of the tokens' states make up the vector. The values are sentence-transformers' names."""

    CLS = "cls"  # the first
    LAST_TOKEN = "lasttoken"
    MAX = "max"
    MEAN = "mean"
    MEAN_SQRT_LEN = "mean_sqrt_len_tokens"  # their sum, divided by the square root of their number
    WEIGHTED_MEAN = "weightedmean"  # the n-th has the weight n


class HeadLayer(Struct, frozen=True):
    """A linear layer that the pooled vector goes through."""

    name: str  # of its tensors, without `.weight`
    inputs: int
    outputs: int
    bias: bool
    tanh: bool = False


class Pooling(Struct, frozen=True, kw_only=True):
    # The runner does this much.
    mode: PoolingMode
    hidden_size: int
    head: tuple[HeadLayer, ...] = ()

    # The front process does the rest. Before the model:
    prompts: dict[str, str] = {}  # texts to put before the input, by name
    default_prompt_name: str | None = None
    lower_case: bool = False
    pad_token: int | None = None  # a decoder classifies at the last token that is not this one
    # After an embedding model:
    normalize: bool = False
    similarity: Similarity = "cosine"
    # After a classifier:
    labels: tuple[str, ...] = ()
    class_activation: ScoreActivation = "softmax"
    score_activation: ScoreActivation = "sigmoid"  # for a pair of texts, if there is one label

    @property
    def dimensions(self) -> int:
        return self.head[-1].outputs if self.head else self.hidden_size


def torch_class(path: str) -> str:
    """sentence-transformers names an activation by its class, as in `torch.nn.modules.activation.Tanh`."""
    return path.rpartition(".")[2] if path.startswith("torch.") else path


def parse_score_activation(path: str) -> ScoreActivation:
    match torch_class(path):
        case "Identity":
            return "identity"
        case "Sigmoid":
            return "sigmoid"
        case _:
            raise ConfigError(f"the score's activation {path!r} is not supported; use a model with Sigmoid or Identity")
