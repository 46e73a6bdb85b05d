"""The panels that show the engine."""

import pytest

from support.browser import PHONE
from support.page import ENDLESS, suspended
from support.processes import Router, Server, side_by_side

pytestmark = pytest.mark.slow


def computed_share(page, row):
    """Of the prompt, as its bar is drawn."""
    cached, computed, still_to_compute, _ = page.each(f"{row} .bar i", "parseFloat(node.style.width)")
    return (cached + computed) / (cached + computed + still_to_compute)


def counts_of_the_last_to_finish(page):
    page.wait_until(lambda: not page.text(".sequence:not(.done)"), "#sequences")
    return page.text(".sequence.done:first-child > :last-child")


def test_a_prompt_is_not_shown_as_computed_before_it_is(server, page):
    page.visit(server)
    page.steer(guided_choice=["Hi"], cache_salt="nothing cached")
    with suspended(server.runner):
        page.send("Hello")
        page.wait_for(".sequence.prefill")
        assert computed_share(page, ".sequence.prefill") == 0
    page.wait_for_answer()
    page.wait_until(lambda: not page.text(".sequence:not(.done)"), "#sequences")
    assert computed_share(page, ".sequence:first-child") == 1


def test_a_finished_row_has_the_counts_of_its_answer(server, page):
    page.visit(server)
    page.steer(guided_choice=["Hello there"])
    with suspended(server.runner):
        page.send("Count my tokens")
        page.wait_for(".sequence.prefill")
    usage = page.wait_for_answer()
    assert usage.startswith("12 tokens") and "of 33 prompt tokens" in usage
    assert counts_of_the_last_to_finish(page) == "33 + 12"


def test_a_request_that_ends_between_two_snapshots_has_a_row(server, page):
    server.complete(prompt="seven b", max_tokens=3, ignore_eos=True)
    page.visit(server)
    assert counts_of_the_last_to_finish(page) == "7 + 3"


def test_the_panels_follow_the_engine(server, page, tmp_path):
    page.visit(server)
    body = {"prompt": "a prompt " * 9, "max_tokens": 900, "ignore_eos": True, "n": 3, "temperature": 0, "stream": True}
    ended = server.http.get("/live").json()["totals"]["ended"]
    with suspended(server.runner):
        response = server.http.send(server.http.build_request("POST", "/v1/completions", json=body), stream=True)
        page.wait_for("#stages .waiting")
        page.wait_for(".sequence.prefill")
        assert page.each("#pool .used", "true")
        page.screenshot(tmp_path / "busy.png")
    response.read()
    page.wait_for("#stages .done", str(ended + 3))
    live = server.http.get("/live").json()
    page.wait_for("#accepted", f"{live['totals']['accepted'] / live['totals']['drafted']:.0%}")
    page.wait_for("#hits", f"{live['hit_rate']:.0%}")
    page.wait_for("#reusable", f"{live['pool']['reusable']:,}")


def test_the_speed_rises_during_an_answer_and_falls_after_it(roomy, page):
    page.visit(roomy)
    page.steer(**ENDLESS)
    page.send("Hello")
    page.wait_until(lambda: page.text("#speed")[0] in "123456789", "#speed")
    page.click("Stop")
    page.wait_until(lambda: page.text("#speed") == "0", "#speed")


def test_a_hidden_tab_asks_for_nothing(server, page):
    def set_hidden(hidden):
        page.run(f"Object.defineProperty(document, 'hidden', {{value: {hidden}, configurable: true}})")
        page.run("document.dispatchEvent(new Event('visibilitychange'))")

    page.visit(server)
    page.run("window.calls = 0; const plain = fetch; window.fetch = (...all) => (calls++, plain(...all))")
    set_hidden("true")
    calls = page.run("calls")
    page.run("new Promise(resolve => setTimeout(resolve, 1000))")
    assert page.run("calls") == calls
    set_hidden("false")
    page.wait_until(lambda: page.run("calls") > calls, "#status")


def test_a_router_shows_its_servers_and_true_counts(checkpoint, page, tmp_path):
    context, generation = (Server(checkpoint(), "--server_role", role) for role in ("CONTEXT", "GENERATION"))
    with side_by_side(context, generation, Router(tmp_path / "a.yaml", [context], [generation])) as (*_, router):
        page.visit(router)
        page.wait_for("#servers", generation.url)
        page.steer(guided_choice=["Hello there"])
        with suspended(context.runner):
            page.send("Count my tokens")
            page.wait_for(".sequence.context")
            page.screenshot(tmp_path / "router.png")
        assert page.wait_for_answer().startswith("12 tokens")
        assert counts_of_the_last_to_finish(page) == "33 + 12"
        page.wait_for("#counters", "1 handed over")
        assert not page.text("#pool-card")

        generation.process.kill()
        page.wait_for(".server.down", generation.url)
        page.wait_for("#status", "no generation server is up")
        page.resize(*PHONE)
        assert page.clipped() == []
