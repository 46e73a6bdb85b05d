"""The page at `/`, and the snapshots that it asks for. None is taken unless it asks, and none holds any text."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain, islice, zip_longest
from pathlib import Path

import quart

from ...actors.cluster.router import RoutedSequence
from ...actors.scheduler.sequence import MAX_RECENTLY_ENDED, Progress, Sequence
from ...actors.system import EngineActors, RouterActors
from ...protocol.errors import UnavailableError
from ...protocol.lifecycle import State
from ..api.bodies import Json
from ..api.service import ApiService

FOLDER = Path(__file__).with_name("page")
TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".mjs": "text/javascript"}
ASSETS = sorted(path.relative_to(FOLDER).as_posix() for path in FOLDER.rglob("*") if path.suffix in TYPES)
FILES = {"/" if name == "index.html" else f"/page/{name}": name for name in ASSETS}
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}
MAX_OPEN_ROWS = 48


async def page_file() -> quart.Response:
    path = FOLDER / FILES[quart.request.path]
    return quart.Response(path.read_bytes(), mimetype=TYPES[path.suffix], headers=HEADERS)


def snapshot(service: ApiService) -> Json:
    runtime = service.runtime
    trouble = runtime.refusal
    try:
        runtime.check_health()
    except UnavailableError as error:
        trouble = trouble or str(error)
    system = runtime.system
    assert isinstance(system, EngineActors | RouterActors)
    return {
        "model": service.name,
        "has_chat_template": runtime.tokenizer.has_chat_template,
        "max_images": runtime.input_processor.images.most,
        "trouble": trouble,
        "totals": system.clients.totals,
        **(_of_engine(system) if isinstance(system, EngineActors) else _of_router(system)),
    }


def _count(stages: list[str], found: Iterable[str]) -> dict[str, int]:
    return dict.fromkeys(stages, 0) | Counter(found)


def _row(stage: str, progress: Progress) -> Json:
    return {"stage": stage, **progress._asdict()}


# An engine.


def _of_engine(system: EngineActors) -> Json:
    statistics = system.statistics()
    sequences = {sequence: scheduler for scheduler in system.schedulers for sequence in scheduler.running}
    for scheduler in system.schedulers:
        preparing = [sequence for sequence in scheduler.sequences.values() if sequence.state is State.PREPARING]
        sequences |= dict.fromkeys([*scheduler.waiting, *preparing], scheduler)
    listed = islice(sequences.items(), MAX_OPEN_ROWS)
    ended = chain.from_iterable(zip_longest(*(scheduler.recently_ended for scheduler in system.schedulers)))
    return {
        "stages": _count(["preparing", "waiting", "prefill", "decode"], map(_sequence_stage, sequences)),
        "sequences": [_row(_sequence_stage(sequence), scheduler.progress(sequence)) for sequence, scheduler in listed],
        "ended": [_row(State.DONE, progress) for progress in islice(filter(None, ended), MAX_RECENTLY_ENDED)],
        "pool": _pool_in_tokens(system),
        "hit_rate": statistics.counters.hit_rate,
        "counters": {
            "steps": statistics.counters.steps,
            "preemptions": statistics.preemptions,
            "runner restarts": statistics.restarts,
        },
    }


def _sequence_stage(sequence: Sequence) -> str:
    if sequence.state is not State.RUNNING:
        return sequence.state
    return "decode" if sequence.is_decoding else "prefill"


def _pool_in_tokens(system: EngineActors) -> dict[str, int]:
    pools = [cache.pool for cache in system.caches]
    layout = pools[0].layout
    used = sum(sum(pool.held) for pool in pools)
    free = sum(len(pool.free) + pool.size - pool.untouched for pool in pools)
    pages = {"used": used, "reusable": sum(pool.size for pool in pools) - used - free, "free": free}
    pages_per_block = layout.pages_per_block or 1  # an encoder has no pages
    return {name: count * layout.tokens_per_block // pages_per_block for name, count in pages.items()}


# A router.


def _of_router(system: RouterActors) -> Json:
    router = system.router
    statistics = system.statistics()
    listed = islice(router.sequences.values(), MAX_OPEN_ROWS)
    return {
        "stages": _count(["waiting", "context", "generation"], map(_routed_stage, router.sequences.values())),
        "sequences": [_row(_routed_stage(routed), routed.progress) for routed in listed],
        "ended": [_row(State.DONE, progress) for progress in router.recently_ended],
        "servers": [{"url": url, "role": role, "load": statistics.servers[url]} for url, role in router.config.servers],
        "counters": {
            "handed over": statistics.handed_over,
            "without a context server": statistics.context_skipped + statistics.context_given_up,
            "resumed elsewhere": statistics.resumed,
        },
    }


def _routed_stage(routed: RoutedSequence) -> str:
    if routed.destination:
        return "context"
    return "generation" if routed.server else "waiting"
