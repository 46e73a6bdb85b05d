"""The file of `actors-engine disaggregated`, in TensorRT-LLM's format."""

import difflib
import re
from typing import Any
from urllib.parse import urlsplit

from ...protocol.config.engine import EngineConfig
from ...protocol.config.options import check_options
from ...protocol.config.router import RouterConfig
from ...protocol.config.server import ServerConfig
from ...protocol.errors import ConfigError
from ..log import log
from .options import FOREIGN, OPTIONS, read_yaml

HOST = re.compile(r"[\w.:%-]+")
SECTIONS = {"context_servers": "context", "generation_servers": "generation"}
SECTION_KEYS = ("num_instances", "urls", "router")
ROUTER_KEYS = ("max_retries", "server_start_timeout", "request_timeout", "conditional_disagg_config")
# With these, TensorRT-LLM starts the servers from the same file. Here they are started by themselves.
SERVER_KEYS = {
    *EngineConfig.__struct_fields__,
    *FOREIGN,
    *(option.rpartition(".")[2] for option in OPTIONS),
    *("pytorch_backend_config", "use_cuda_graph", "enable_overlap_scheduler"),
}


def read_router_file(path: str, overrides: dict[str, Any]) -> tuple[RouterConfig, ServerConfig, str | None]:
    """Also returns the cluster's secret, if that is given."""
    given = _nested(read_yaml(path)) | overrides
    if "hostname" in given:
        given = {"host": given.pop("hostname")} | given
    secret = given.pop("cluster_secret", None)
    serving = {
        name: given.pop(name) for name in ServerConfig.__struct_fields__ if name in given and name != "server_role"
    }
    routing = {name: given.pop(name) for name in ROUTER_KEYS if name in given}
    sections = {name: _mapping(name, given.pop(name, {})) for name in SECTIONS}
    for name, section in sections.items():
        if conflicts := [key for key in given if key in section and section[key] != given[key]]:
            raise ConfigError(f"{conflicts[0]} has one value at the top of {path}, and another in {name}")
        routing |= _read_section(name, given | section)
    if ignored := sorted({*given, *(key for section in sections.values() for key in section)} - {*SECTION_KEYS}):
        log.warning("the router ignores %s; give those to the servers themselves", ", ".join(ignored))
    if not routing["generation_urls"]:
        raise ConfigError(f"{path} lists no generation_servers; give that section its `urls`")
    if len({*routing["generation_urls"], *routing["context_urls"]}) < len(
        routing["generation_urls"] + routing["context_urls"]
    ):
        raise ConfigError(f"{path} lists a server twice")

    conditional = _mapping("conditional_disagg_config", routing.pop("conditional_disagg_config", {}))
    if unknown := sorted(conditional.keys() - {"max_local_prefill_length"}):
        raise ConfigError(
            f"unknown option 'conditional_disagg_config.{unknown[0]}'; did you mean max_local_prefill_length?"
        )
    routing.setdefault(
        "generation_policy", "kv_cache_aware" if conditional or not routing["context_urls"] else "round_robin"
    )
    if conditional and routing["generation_policy"] != "kv_cache_aware":
        raise ConfigError("conditional_disagg_config needs the router kv_cache_aware in generation_servers")
    return (
        check_options(RouterConfig, routing | conditional),
        check_options(ServerConfig, serving),
        secret and str(secret),
    )


def _nested(options: dict[str, Any]) -> dict[str, Any]:
    """With each dotted name put into its section, and without nulls."""
    nested: dict[str, Any] = {}
    for name, value in sorted(options.items(), key=lambda option: str(option[0]).count(".")):
        *sections, last = str(name).split(".")
        if value is not None:
            place = nested
            for section in sections:
                place[section] = _mapping(section, place.get(section, {}))
                place = place[section]
            place[last] = value
    return nested


def _read_section(name: str, section: dict[str, Any]) -> dict[str, Any]:
    for key in section.keys() - {*SECTION_KEYS, *SERVER_KEYS}:
        known = [*SECTION_KEYS, *ROUTER_KEYS, *SECTIONS, "hostname", *ServerConfig.__struct_fields__]
        near = difflib.get_close_matches(key, known, 1)
        raise ConfigError(f"unknown option {key!r}; " + (f"did you mean {near[0]}?" if near else "remove it"))
    urls = section.get("urls") or []
    urls = [_read_url(url) for url in (urls if isinstance(urls, list) else [urls])]
    if section.get("num_instances") not in (None, len(urls), str(len(urls))):
        raise ConfigError(f"{name} has num_instances {section['num_instances']}, but {len(urls)} urls")
    router = _mapping(f"{name}.router", section.get("router") or {})
    if tuning := sorted(router.keys() - {"type"}):
        log.warning("the router ignores %s in %s.router; it asks the servers", ", ".join(tuning), name)
    if (policy := router.get("type")) == "conversation":
        log.warning("the router `conversation` is kv_cache_aware here, which keeps a conversation where its prefix is")
        policy = "kv_cache_aware"
    if policy not in (None, "round_robin", "load_balancing", "kv_cache_aware"):
        raise ConfigError(f"option {name}.router.type: must be one of round_robin, load_balancing, kv_cache_aware")
    return {f"{SECTIONS[name]}_urls": urls} | ({f"{SECTIONS[name]}_policy": policy} if policy else {})


def _read_url(given: Any) -> str:
    url = str(given).strip().rstrip("/")
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        is_plain = HOST.fullmatch(parts.hostname or "") and not parts.path
        if parts.scheme in ("http", "https") and parts.port and is_plain:
            return parts.geturl()
    except ValueError:
        pass
    raise ConfigError(f"{url!r} is not a server's address; write host:port")


def _mapping(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ConfigError(f"option {name}: Expected `object`, got `{type(value).__name__}`")
    return {str(key): inner for key, inner in value.items()}
