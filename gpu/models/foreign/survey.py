"""Taking one of transformers' models apart, and finding out by trial whether we would compute it rightly."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from ....protocol.cache_kinds import Full, Window
from ....protocol.model_info import CachedLayer, KeysAndValues
from ...kernels.options import AttentionOptions
from ...kernels.reference import attention_weights
from .refusals import UnfitError

Mask = Callable[..., Tensor]  # whether a key is seen, by batch, head, query position and key position
Attend = Callable[[Tensor, Tensor, Tensor, AttentionOptions, Mask | None], Tensor]  # all of [rows, heads, head_dim]

OUR_ATTENTION = "actors_engine"
UNSUPPORTED_OPTIONS = {
    "indices": "picks the positions that it attends to",
    "block_indices": "picks the blocks that it attends to",
    "position_bias": "biases its scores",
}
SHUFFLE = [5, 2, 7, 0, 3, 6, 1, 4]
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1, torch.float16: 0.02}  # of the logits' spread, by matmul input

_attend: ContextVar[Attend] = ContextVar("attend")  # not every model hands its arguments down to its layers


def _attention(
    _: object, query: Tensor, key: Tensor, value: Tensor, attention_mask: Mask | None = None, **given: Any
) -> tuple[Tensor, None]:
    if option := next((name for name in UNSUPPORTED_OPTIONS if given.get(name) is not None), None):
        raise UnfitError(f"it {UNSUPPORTED_OPTIONS[option]}, which our attention cannot do")
    sinks = given.get("s_aux")
    options = AttentionOptions(
        scale=given.get("scaling") or query.shape[-1] ** -0.5,
        soft_cap=given.get("softcap"),
        sinks=None if sinks is None else sinks.float().reshape(query.shape[1]),
    )
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return _attend.get()(query, key, value, options, attention_mask)[None], None


transformers.AttentionInterface.register(OUR_ATTENTION, _attention)
transformers.AttentionMaskInterface.register(OUR_ATTENTION, lambda mask_function, **_: mask_function)


def text_decoder(model: Any) -> Any:
    """The module that leads from tokens to the last states. In a wrapper it may lie several levels down."""
    while isinstance(inner := model.get_decoder(), transformers.PreTrainedModel) and inner is not model:
        model = inner
    return model


def run_body(body: Callable[..., Any], tokens: Tensor, positions: Tensor, attend: Attend) -> Any:
    given = {"input_ids": tokens, "position_ids": positions, "attention_mask": torch.ones_like(tokens)}
    token = _attend.set(attend)
    try:
        return body(**{name: tensor[None] for name, tensor in given.items()}, use_cache=False)
    finally:
        _attend.reset(token)


class AttentionCalls:
    """What a model's layers have asked of our attention."""

    def __init__(self, context: int) -> None:
        self._context = context
        self._shapes = set[tuple[int, int, int]]()
        self.windows: list[int | None] = []

    def note(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, mask: Mask | None) -> None:
        self._shapes.add((key.shape[1], key.shape[2], value.shape[2]))
        self.windows.append(_window(mask, self._context))
        self.cached_content()

    def cached_content(self) -> KeysAndValues:
        """It raises unless that is the same in all layers."""
        if not self.windows:
            raise UnfitError("its attention cannot be replaced by ours")
        (kv_heads, head_dim, value_dim), *others = self._shapes
        if others or head_dim != value_dim or head_dim % 2:
            raise UnfitError("its keys and values do not all have one even size, as our pool needs")
        return KeysAndValues(kv_heads, head_dim)


class SplitModel:
    """The body leads to the last states, and the head from those to the logits, with any scaling around it."""

    def __init__(self, model: Any) -> None:
        self.place = next(model.parameters()).device
        self.trial = torch.arange(len(SHUFFLE), device=self.place)
        self.expected: Tensor = model(input_ids=self.trial[None] + 1, use_cache=False).logits[0]  # while it is whole
        model.set_attn_implementation(OUR_ATTENTION)
        self._model = model
        self._body = text_decoder(model).forward
        self._output: Any = None
        text_decoder(model).forward = lambda *_, **__: self._output

    def body(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        self._output = run_body(self._body, tokens, positions, attend)
        return torch.as_tensor(self._output[0][0])

    def head(self, states: Tensor) -> Tensor:
        self._output = type(self._output)(last_hidden_state=states[None])
        return torch.as_tensor(self._model(inputs_embeds=states[None], use_cache=False).logits[0])


class Measured(NamedTuple):
    hidden_size: int
    head_dim: int
    cached_layers: tuple[CachedLayer, ...]


def survey(model: SplitModel, context: int, operand_dtype: torch.dtype) -> Measured:
    """A short text with its rows shuffled must give the logits that the untouched model gave for it."""
    positions = model.trial[SHUFFLE]
    calls = AttentionCalls(context)

    def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, mask: Mask | None) -> Tensor:
        calls.note(query, key, value, options, mask)
        results = []
        for heads, seen in zip(query, _seen(positions[:, None], positions, calls.windows[-1]), strict=True):
            products = torch.einsum("hgd,thd->hgt", heads.unflatten(0, (key.shape[1], -1)), key[seen])
            results.append(torch.einsum("hgt,thd->hgd", attention_weights(products, options), value[seen]))
        return torch.stack(results).flatten(1, 2)

    states = model.body(positions + 1, positions, attend)
    content = calls.cached_content()
    logits = model.head(states)
    expected = model.expected[positions]
    if not (logits - expected).square().mean().sqrt() <= TOLERANCES[operand_dtype] * expected.std():
        raise UnfitError("its logits change with our attention and positions, so it would be computed wrongly")
    cached_layers = tuple(CachedLayer(Window(window) if window else Full(), content) for window in calls.windows)
    return Measured(states.shape[1], content.head_dim, cached_layers)


def _window(mask: Mask | None, context: int) -> int | None:
    if mask is None:
        return None
    if isinstance(mask, Tensor):
        raise UnfitError("its layers make attention masks of their own, which our attention cannot follow")
    keys = torch.arange(context)
    zero = torch.tensor(0)
    queries = keys[[0, context // 2, -2, -1], None]
    seen = mask(zero, zero, queries, keys)
    window = int(seen[-1].sum())
    if not (seen == _seen(queries, keys, window)).all():
        raise UnfitError("its attention mask is neither causal nor a sliding window")
    return window if window < context else None


def _seen(queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
    return (keys <= queries) & (keys > queries - window) if window else keys <= queries
