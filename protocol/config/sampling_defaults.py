"""The sampling parameters of a request that leaves them unset, from a checkpoint or from the options."""

from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from .options import Count, doc

Fraction = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]


class SamplingDefaults(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The names are those of `generation_config.json`."""

    temperature: Annotated[
        Annotated[float, Meta(ge=0, le=1e6)] | None, doc("The `temperature` of a request that sets none.")
    ] = None
    top_k: Annotated[Annotated[int, Meta(ge=-1)] | None, doc("The `top_k` of a request that sets none.")] = None
    top_p: Annotated[Fraction | None, doc("The `top_p` of a request that sets none.")] = None
    min_p: Annotated[Fraction | None, doc("The `min_p` of a request that sets none.")] = None
    repetition_penalty: Annotated[
        Annotated[float, Meta(ge=0.01, le=100)] | None, doc("The `repetition_penalty` of a request that sets none.")
    ] = None
    presence_penalty: Annotated[Penalty | None, doc("The `presence_penalty` of a request that sets none.")] = None
    frequency_penalty: Annotated[Penalty | None, doc("The `frequency_penalty` of a request that sets none.")] = None
    max_new_tokens: Annotated[Count | None, doc("The `max_tokens` of a request that sets no limit.")] = None

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in structs.asdict(self).items() if value is not None}

    def as_params(self) -> dict[str, Any]:
        """Those that are set, under their names in a request."""
        return {"max_tokens" if name == "max_new_tokens" else name: value for name, value in self.given().items()}
