"""How requests name LoRA adapters, and vLLM's routes that load and unload them."""

from contextvars import ContextVar
from typing import Any

from msgspec import Struct

from ...protocol.errors import ConfigError, RequestError
from ..engine.adapters import PARAM, AdapterName, AdapterPath, Adapters, LoRARequest
from ..engine.validation import convert
from .decoding import read_fields
from .errors import StatusError

FLAG = "allow_runtime_lora_updating"
MAX_LISTED = 16  # names in an error
# Whether the request that is being read may make the engine read a path. Each way in sets it.
may_read_paths = ContextVar("may_read_paths", default=False)


class LoadBody(Struct, forbid_unknown_fields=True):
    lora_name: AdapterName
    lora_path: AdapterPath
    load_inplace: bool = False


class UnloadBody(Struct, forbid_unknown_fields=True):
    lora_name: AdapterName
    lora_int_id: int | None = None  # ignored


class ModelNames:
    """The served model's name, and those of its adapters."""

    def __init__(self, base: str, adapters: Adapters) -> None:
        self._base = base
        self._adapters = adapters
        if base in adapters.by_name:
            raise ConfigError(f"an adapter has the model's name, {base}; rename it, or set served_model_name")

    def all(self) -> list[str]:
        return [self._base, *self._adapters.by_name]

    def not_found(self, name: object) -> StatusError:
        names = self.all()
        listed = ", ".join(names[:MAX_LISTED]) + (", ..." if len(names) > MAX_LISTED else "")
        error = StatusError(404, f"there is no model {name!r:.200} here; use one of: {listed}", "model_not_found")
        error.param = "model"
        return error

    def choose(self, model: Any, request: LoRARequest | None) -> tuple[str, LoRARequest | None]:
        """From a body's two fields. Returns the name that the reply carries, and the adapter to use."""
        request = request and self._permitted(request)
        if not self._adapters.served.is_enabled or model in (None, "", self._base):
            return self._base, request
        if request and model == request.lora_name:
            return model, request
        if not isinstance(model, str) or model not in self._adapters.by_name:
            raise self.not_found(model)
        if request:
            raise RequestError(f"model names the adapter {model!r}, and {PARAM} another; leave one out", PARAM)
        return model, LoRARequest(model)

    def _permitted(self, request: LoRARequest) -> LoRARequest:
        if not request.lora_path or may_read_paths.get() or not self._adapters.served.is_enabled:
            return request
        if name := self._adapters.name_at_start(request.lora_path):
            return LoRARequest(name)
        raise StatusError(403, f"lora_path needs a server that was started with --{FLAG}, and from a web page its key")

    def load(self, data: bytes) -> str:
        body = convert(read_fields(data), LoadBody)
        if body.lora_name == self._base or not body.lora_path:
            param = "lora_name" if body.lora_path else "lora_path"
            raise RequestError("give the adapter a lora_path, and a lora_name other than the model's", param)
        self._adapters.load(body.lora_name, body.lora_path, body.load_inplace)
        return f"Success: LoRA adapter '{body.lora_name}' added successfully."

    def unload(self, data: bytes) -> str:
        body = convert(read_fields(data), UnloadBody)
        if body.lora_name not in self._adapters.by_name:
            raise StatusError(404, f"there is no adapter named {body.lora_name!r}", "model_not_found")
        self._adapters.unload(body.lora_name)
        return f"Success: LoRA adapter '{body.lora_name}' removed successfully."
