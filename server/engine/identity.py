"""The secret by which servers know each other, and what must be alike in them."""

import contextlib
import hashlib
import ipaddress
import os
import secrets
import tempfile
from collections.abc import Sequence

import msgspec
from msgspec import structs

from ...protocol.adapters import ServedAdapters
from ...protocol.config.engine import EngineConfig
from ...protocol.errors import ConfigError
from ...protocol.home import cache_home
from ...protocol.layout import KvLayout
from ...protocol.messages import Fingerprint
from ...protocol.model_info import ModelInfo

SECRET_VARIABLE = "ACTORS_ENGINE_CLUSTER_SECRET"
MIN_SECRET = 16
UPDATABLE = "any, with enable_weight_updates"


def find_secret(given: str | None, hosts: Sequence[str]) -> str:
    """Among one user's processes on one host, a file that only they can read will do."""
    if secret := given or os.environ.get(SECRET_VARIABLE):
        if len(secret) < MIN_SECRET:
            raise ConfigError(f"{SECRET_VARIABLE} needs at least {MIN_SECRET} characters")
        return secret
    if remote := [host for host in hosts if not is_loopback(host)]:
        raise ConfigError(f"{remote[0]} is beyond loopback, so all servers need the same secret in {SECRET_VARIABLE}")
    path = cache_home() / "cluster-secret"
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, contextlib.suppress(FileExistsError):
                print(secrets.token_hex(32), file=draft, flush=True)
                os.link(draft.name, path)  # whole or not at all, and the first to start wins
        return path.read_text().strip()
    except OSError as error:
        raise ConfigError(f"cannot keep a secret in {path} ({error.strerror}); set {SECRET_VARIABLE}") from None


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def identify(model: ModelInfo, fingerprint: Fingerprint, config: EngineConfig, tokenizer: str) -> dict[str, str]:
    """All that decides which tokens a request gets."""
    if config.enable_weight_updates:  # each transfer and each resumed sequence is then checked by itself
        fingerprint = Fingerprint(UPDATABLE, UPDATABLE)
    drafter: str = config.speculative_config.decoding_type or "none"
    if model.drafter:
        drafter = f"{drafter} {fingerprint.drafter} {_shape(model.drafter)}"
    shape = _shape(model)
    if model.foreign:  # only its runner applies the windows
        shape += f" {config.kv_cache_config.max_attention_window}"
    return {
        "weights": fingerprint.weights,
        "dtype": model.dtype,
        "quantization": config.quantization or "none",
        "KV dtype": config.kv_cache_config.dtype,
        "drafter": drafter,
        "image options": _digest(msgspec.msgpack.encode(model.vision)),
        "sampling defaults": str(model.sampling_defaults.given()),
        "config.json or attention windows": shape,
        "tokenizer": _digest(tokenizer.encode()),
        "guided_decoding_backend": config.guided_decoding_backend,
        "logprobs_mode": config.logprobs_mode,
        "max_logprobs": str(config.max_logprobs),
        "max_beam_width": str(config.max_beam_width),
    }


def identify_adapters(adapters: ServedAdapters) -> dict[str, str]:
    """A router may send a request for any of them to any of its servers."""
    named = {f"adapter {name}": adapter.digest for name, adapter in adapters.by_name.items()}
    return named | ({"served adapter": adapters.default.digest} if adapters.default else {})


def identify_blocks(layout: KvLayout) -> dict[str, str]:
    groups = [(group.kind, group.layers) for group in layout.groups]
    return {
        "tokens_per_block": str(layout.tokens_per_block),
        "windows that are shorter than max_seq_len": _digest(msgspec.msgpack.encode(groups)),
    }


def _shape(model: ModelInfo) -> str:
    return _digest(
        msgspec.msgpack.encode(
            structs.replace(model, weight_files=(), ignored_keys=(), why_no_images=None, drafter=None)
        )
    )


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]
