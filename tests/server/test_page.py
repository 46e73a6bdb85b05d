"""What the server gives the page at `/`: its files, and snapshots. The tests in tests/page open it in a browser."""

import re
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from actors_engine import SamplingParams
from actors_engine.server.http.live import FILES, FOLDER
from support.local import complete, local_runtime, random_prompt
from support.processes import eventually

LONG = {"prompt": "a secret " * 9, "max_tokens": 900, "ignore_eos": True, "stream": True}


def test_the_page_needs_nothing_from_elsewhere(plain):
    for path in FILES:
        response = plain.http.get(path)
        assert response.status_code == 200
        assert response.headers["Content-Security-Policy"].startswith("default-src 'self';")
        if "/vendor/" not in path:
            assert not re.search("https?:|innerHTML", response.text)


def test_every_file_of_the_page_is_packaged():
    settings = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    patterns = settings["tool"]["setuptools"]["package-data"]["actors_engine.server.http"]
    packaged = {path for pattern in patterns for path in FOLDER.parent.glob(pattern)}
    assert packaged == set(FOLDER.rglob("*"))


def test_each_vendored_library_has_its_licence_and_its_version_noted():
    notes = (FOLDER / "vendor/README.md").read_text()
    scripts = [FOLDER / name for name in FILES.values() if name.startswith("vendor/")]
    assert scripts
    for script in scripts:
        version = re.search(r"\d+\.\d+\.\d+", script.read_text())[0]
        assert f"| `{script.parent.name}` | {version} |" in notes
        assert script.with_name("LICENSE").exists()


def test_a_snapshot_follows_a_request_and_holds_none_of_its_text(plain):
    def live():
        response = plain.http.get("/live")
        assert "secret" not in response.text
        return response.json()

    before = eventually(lambda: not (now := live())["pool"]["used"] and now)
    plain.runner.suspend()
    try:
        events = plain.events(**LONG | {"max_tokens": 5, "cache_salt": "page"})
        with ThreadPoolExecutor(1) as pool:
            reading = pool.submit(list, events)
            during = eventually(lambda: (now := live())["stages"]["prefill"] and now)
            plain.runner.resume()
            reading.result()
    finally:
        plain.runner.resume()
    after = eventually(lambda: not (now := live())["pool"]["used"] and now)
    (row,) = during["sequences"]
    assert (row["stage"], row["prompt"], row["generated"], during["pool"]["used"]) == ("prefill", 81, 0, 96)
    assert row["computed"] == 0
    assert after["ended"][0] == row | {"stage": "done", "computed": 81, "generated": 5}
    assert [after["totals"][name] - before["totals"][name] for name in ("generated", "ended")] == [5, 1]
    assert (
        after["pool"]["reusable"] - before["pool"]["reusable"] == 96 == before["pool"]["free"] - after["pool"]["free"]
    )
    assert not after["sequences"] and "/live" not in plain.log


async def test_a_chunk_of_a_prompt_counts_as_computed_once_its_step_is_done(checkpoint):
    runtime = local_runtime(checkpoint(), max_num_tokens=32, max_batch_size=4)
    seen = set()
    async with runtime.open():
        scheduler = runtime.system.scheduler
        receive = scheduler.receive

        def receive_and_look(message):
            receive(message)
            for sequence in scheduler.running:
                seen.add((scheduler.counters.steps, scheduler.progress(sequence).computed))

        scheduler.receive = receive_and_look
        await complete(runtime, [(random_prompt(100), SamplingParams(max_tokens=2, ignore_eos=True))])
    assert seen == {(0, 0), (1, 32), (2, 64), (3, 96), (4, 100)}
