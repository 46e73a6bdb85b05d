"""The page while its server is loading, frozen or gone."""

import psutil
import pytest

from support.page import ENDLESS, suspended
from support.processes import Server, eventually

pytestmark = pytest.mark.slow


def is_shown_as_stale(page):
    is_dimmed = all(page.each("#engine .card", "getComputedStyle(node).opacity < 1"))
    return is_dimmed and "These figures are stale" in page.text("#engine") and not page.text("#speed").isdigit()


def test_a_message_sent_while_the_model_loads_can_be_retried(checkpoint, page, request, tmp_path):
    server = Server(checkpoint())
    request.addfinalizer(server.__exit__)
    with suspended(eventually(lambda: server.runner, 180)):
        page.open(server.url)
        page.wait_for("#status", "the model is still loading")
        page.steer(guided_choice=["Hi"])
        page.send("Hello")
        page.wait_for(".error", "the model is still loading")
        page.screenshot(tmp_path / "loading.png")
    eventually(lambda: server.health() == 200, 180)
    page.click("Retry")
    page.wait_for_answer()
    assert page.text(".user, .said, .error") == "Hello Hi"


def test_a_server_that_dies_is_reported_in_plain_words_and_can_be_retried(roomy_checkpoint, page, tmp_path):
    with Server(roomy_checkpoint) as server:
        page.visit(server)
        page.steer(**ENDLESS)
        page.send("Hello")
        page.wait_for(".said")
        server.process.kill()
        assert page.wait_for(".error") == "The answer broke off: the connection to the server was lost."
        page.wait_until(lambda: is_shown_as_stale(page), "#engine")

        page.send("Are you there?")
        page.wait_for(".error", "No answer: the server is not responding.")
        page.screenshot(tmp_path / "down.png")

        server.restart()
        page.wait_for("#status", "live")
        page.steer(guided_choice=["Yes"])
        page.click("Retry")
        page.wait_for_answer()
        assert page.each(".user", "node.innerText") == ["Hello", "Are you there?"]
        assert page.each(".said", "node.innerText")[-1] == "Yes"


def test_a_message_sent_without_a_connection_can_be_retried(server, page):
    def set_offline(offline):
        limits = {"latency": 0, "downloadThroughput": -1, "uploadThroughput": -1}
        page.call("Network.emulateNetworkConditions", offline=offline, **limits)

    page.visit(server)
    page.steer(guided_choice=["Hi"])
    set_offline(True)
    page.send("Hello")
    assert page.wait_for(".error") == "No answer: the server is not responding."
    set_offline(False)
    page.click("Retry")
    page.wait_for_answer()
    assert page.text(".user, .said, .error") == "Hello Hi"


def test_the_figures_of_a_frozen_server_are_stale_until_it_thaws(server, page, tmp_path):
    page.visit(server)
    page.ask("Hello", "Hi")
    with suspended(psutil.Process(server.process.pid)):
        page.wait_for("#status", "the server is not responding")
        assert is_shown_as_stale(page)
        page.screenshot(tmp_path / "frozen.png")
    page.wait_until(lambda: page.text("#status") == "live" and "stale" not in page.text("#engine"), "#engine")
    assert not any(page.each("#engine .card", "getComputedStyle(node).opacity < 1"))


def test_an_answer_that_the_server_gives_up_does_not_look_finished(roomy, page):
    page.visit(roomy)
    page.steer(**ENDLESS, timeout=0.1)
    page.send("Hello")
    page.wait_for(".error", 'the server ended it with "timeout"')
