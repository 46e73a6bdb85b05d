"""The forms of a prompt, and telling one prompt from a list of them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NotRequired, TypedDict


class TextPrompt(TypedDict):
    prompt: str
    multi_modal_data: NotRequired[Mapping[str, Any]]
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    multi_modal_data: NotRequired[Mapping[str, Any]]
    cache_salt: NotRequired[str]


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


def also_takes_prompts(generate: Callable[..., Any]) -> Callable[..., Any]:
    """vLLM calls the first argument `prompts`, and returns a list even for one. The signature stays as it is."""

    @functools.wraps(generate)
    def wrapper(llm: object, *arguments: Any, **keywords: Any) -> Any:
        if "prompts" in keywords:
            if arguments or "inputs" in keywords:
                raise TypeError("prompts is another name for inputs; give one")
            prompts = keywords.pop("prompts")
            keywords["inputs"] = [prompts] if is_one_prompt(prompts) else prompts
        return generate(llm, *arguments, **keywords)

    return wrapper
