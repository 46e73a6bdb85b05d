"""The page at `/`: what it is told, and what a browser makes of it. Screenshots are left in the tests' folders."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from actors_engine.server.http.live import FILES, FOLDER
from support.browser import Browser
from support.processes import Router, Server, eventually, side_by_side

LONG = {"prompt": "a secret " * 9, "max_tokens": 900, "ignore_eos": True, "stream": True}
MARKUP = "<img src=x onerror='window.ran=1'><b>bold</b> "


def test_the_page_needs_nothing_from_elsewhere(plain):
    assert sorted(FILES.values()) == sorted(path.name for path in FOLDER.iterdir())
    for path in FILES:
        response = plain.http.get(path)
        assert response.status_code == 200 and not re.search("https?:|innerHTML", response.text)
        assert response.headers["Content-Security-Policy"].startswith("default-src 'self';")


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
    assert [after["totals"][name] - before["totals"][name] for name in ("generated", "ended")] == [5, 1]
    assert (
        after["pool"]["reusable"] - before["pool"]["reusable"] == 96 == before["pool"]["free"] - after["pool"]["free"]
    )
    assert not after["sequences"] and "/live" not in plain.log


@pytest.fixture
def browser(tmp_path):
    with Browser(tmp_path / "profile") as browser:
        yield browser
        assert not browser.heard("Runtime.exceptionThrown")


def asked_for(browser):
    return [sent["request"]["url"] for sent in browser.heard("Network.requestWillBeSent")]


@pytest.mark.soak
def test_a_chat_beside_the_live_engine_behind_a_key(checkpoint, browser, tmp_path):
    flags = "--api_key", "sesame", "--decoding_type", "NGram", "--max_batch_size", 2, "--kv_cache_max_tokens", 4096
    with Server(checkpoint(), *flags, "--served_model_name", MARKUP) as server:
        server.http.headers["x-api-key"] = "sesame"
        browser.call("Page.navigate", url=server.url)
        browser.wait_for("#lock", "needs its API key")
        browser.enter("#key", "wrong")
        browser.wait_for("#lock", "not accepted")
        assert not browser.text("#model")
        browser.enter("#key", "sesame")
        assert browser.wait_for("#model") == MARKUP

        browser.run("document.getElementById('seed').value = 1")
        history = []
        for turn, text in enumerate([MARKUP, "And then?"], 1):
            browser.enter("#prompt", text)
            browser.wait_for(f".assistant:nth-child({2 * turn}) small", "from the cache")
            history.append({"role": "user", "content": text})
            asked = {"messages": history, "seed": 1, "temperature": 0.7}
            history.append(server.http.post("/v1/chat/completions", json=asked).json()["choices"][0]["message"])
            assert browser.text(".user, .said") == " ".join(message["content"] for message in history)
        assert browser.run("[window.ran, document.querySelector('img, .user b')]") == [None, None]
        browser.enter("#prompt", "a" * 2000)
        browser.wait_for(".error", "the model's context is 1024")

        server.runner.suspend()
        stopped = server.http.get("/live").json()["totals"]["ended"]
        with server.http.stream("POST", "/v1/completions", json=LONG | {"n": 3, "temperature": 0}) as stream:
            browser.wait_for("#stages .waiting")
            browser.wait_for(".sequence.prefill")
            assert browser.run("document.querySelectorAll('#pool .used').length") > 0
            browser.screenshot(tmp_path / "engine.png")
            server.runner.resume()
            eventually(lambda: browser.text("#speed") != "0")
            stream.read()
        browser.wait_for("#stages .done", str(stopped + 3))
        live = server.http.get("/live").json()
        browser.wait_for("#accepted", f"{live['totals']['accepted'] / live['totals']['drafted']:.0%}")
        browser.wait_for("#hits", f"{live['hit_rate']:.0%}")
        browser.wait_for("#reusable", f"{live['pool']['reusable']:,}")

        browser.run("Object.defineProperty(document, 'hidden', {value: true}); new Promise(r => setTimeout(r, 1000))")
        count = len(asked_for(browser))
        browser.run("new Promise(resolve => setTimeout(resolve, 1000))")
        assert len(asked_for(browser)) == count
        assert all(url.startswith((server.url, "data:")) for url in asked_for(browser))


@pytest.mark.soak
def test_a_router_shows_its_servers(checkpoint, browser, tmp_path):
    context, generation = (Server(checkpoint(), "--server_role", role) for role in ("CONTEXT", "GENERATION"))
    with side_by_side(context, generation, Router(tmp_path / "a.yaml", [context], [generation])) as (*_, router):
        browser.call("Page.navigate", url=router.url)
        browser.wait_for("#servers", generation.url)
        context.runner.suspend()
        browser.enter("#prompt", "Hello")
        browser.wait_for(".sequence.context")
        browser.screenshot(tmp_path / "router.png")
        context.runner.resume()
        browser.wait_for(".assistant small", "from the cache")
        browser.wait_for("#counters", "1 handed over")
        assert not browser.text("#pool-card")
        generation.process.kill()
        browser.wait_for(".server.down", generation.url)
        browser.wait_for("#status", "no generation server is up")
