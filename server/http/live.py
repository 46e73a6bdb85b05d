"""The page at `/`, and the snapshots that it asks for. None is taken unless it asks, and none holds any text."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import quart

from ...actors.cluster.router import Journey
from ...actors.sequence import Sequence
from ...actors.system import RouterSystem, System
from ...protocol.errors import UnavailableError
from ...protocol.lifecycle import State
from ..api.bodies import Json
from ..api.service import Service

FOLDER = Path(__file__).with_name("page")
FILES = {"/": "index.html"} | {f"/page/{name}": name for name in ("style.css", "api.js", "chat.js", "engine.js")}
TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}
MOST_ROWS = 48


async def page_file() -> quart.Response:
    name = FILES[quart.request.path]
    return quart.Response((FOLDER / name).read_bytes(), mimetype=TYPES[name.partition(".")[2]], headers=HEADERS)


def snapshot(service: Service) -> Json:
    runtime, trouble = service.runtime, service.runtime.refusal
    try:
        runtime.check_health()
    except UnavailableError as error:
        trouble = trouble or str(error)
    system = runtime.system
    assert isinstance(system, System | RouterSystem)
    return {
        "model": service.name,
        "has_chat_template": runtime.tokenizer.has_chat_template,
        "trouble": trouble,
        "totals": system.clients.totals,
        **(_of_engine(system) if isinstance(system, System) else _of_router(system)),
    }


def _of_engine(system: System) -> Json:
    def stage(sequence: Sequence) -> str:
        if sequence.state is not State.RUNNING:
            return sequence.state
        has_grown = len(sequence.submit.prompt) + len(sequence.generated) > len(sequence.tokens)  # since it waited
        return "decode" if has_grown else "prefill"

    def row(own: Sequence) -> Json:
        prompt = len(own.submit.prompt)
        computed = min(own.planned, prompt) if own.state is State.RUNNING else 0
        return _row(own.id, stage(own), prompt, min(own.cached, computed), computed, len(own.generated))

    scheduler, pool, now = system.scheduler, system.cache.pool, system.statistics()
    preparing = [own for own in scheduler.sequences.values() if own.state is State.PREPARING]
    sequences = [*scheduler.running, *scheduler.waiting, *preparing]
    used, free = sum(pool.held), len(pool.free) + pool.size - pool.untouched
    pages = {"used": used, "reusable": pool.size - used - free, "free": free}
    return {
        "stages": _count(["preparing", "waiting", "prefill", "decode"], map(stage, sequences)),
        "sequences": list(map(row, sequences[:MOST_ROWS])),
        "pool": {name: count * now.tokens_per_block // pool.layout.pages_per_block for name, count in pages.items()},
        "hit_rate": now.tally.hit_rate,
        "counters": {"steps": now.tally.steps, "preemptions": now.preemptions, "runner restarts": now.restarts},
    }


def _of_router(system: RouterSystem) -> Json:
    def stage(journey: Journey) -> str:
        return "context" if journey.destination else "generation" if journey.server else "waiting"

    def row(own: Journey) -> Json:
        prompt, generated = len(own.submit.prompt), len(own.generated)
        return _row(own.submit.sequence, stage(own), prompt, 0, prompt if generated else 0, generated)

    journeys, now = system.router.journeys.values(), system.statistics()
    return {
        "stages": _count(["waiting", "context", "generation"], map(stage, journeys)),
        "sequences": list(map(row, islice(journeys, MOST_ROWS))),
        "servers": [{"url": url, "role": role, "load": now.servers[url]} for url, role in system.router.config.servers],
        "counters": {
            "handed over": now.handed_over,
            "without a context server": now.context_skipped + now.context_given_up,
            "resumed elsewhere": now.resumed,
        },
    }


def _count(stages: list[str], found: Iterable[str]) -> dict[str, int]:
    return dict.fromkeys(stages, 0) | Counter(found)


def _row(id: int, stage: str, prompt: int, cached: int, computed: int, generated: int) -> Json:
    return {"id": id, "stage": stage, "prompt": prompt, "cached": cached, "computed": computed, "generated": generated}
