"""Sending, stopping, and how an answer ends."""

import pytest

from support.browser import DESKTOP, PHONE
from support.page import ENDLESS, WORDS, suspended

pytestmark = pytest.mark.slow
MANY_LINES = "\n".join(f"line {number}" for number in range(60))
IS_IN_SIGHT = """{
    const box = node.getBoundingClientRect();
    return node.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2));
}"""


def test_a_chat_gets_the_answers_that_the_api_gives(server, page):
    page.visit(server)
    page.steer(guided_regex="[a-z]{20}")
    page.fill("#seed", "1")
    history = []
    for question in ("Hello", "And then?"):
        page.ask(question)
        history.append({"role": "user", "content": question})
        body = {"messages": history, "seed": 1, "temperature": 0.7, "guided_regex": "[a-z]{20}"}
        history.append(server.http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"])
        assert page.each(".user, .said", "node.innerText") == [message["content"] for message in history]
    assert "Cut off" not in page.text("#messages")


def test_a_system_prompt_comes_before_the_chat_and_outlives_a_reload(server, page):
    page.visit(server)
    page.run("document.getElementById('system-box').open = true")
    page.fill("#system", "Be brief.")
    page.visit(server)
    assert page.run("document.getElementById('system-box').open")
    page.ask("Hello", "Hi")
    assert [message["content"] for message in page.sent()[-1]["messages"]] == ["Be brief.", "Hello"]
    assert page.sent()[-1]["messages"][0]["role"] == "system"


def test_a_double_click_sends_once(server, page):
    page.visit(server)
    page.steer(guided_choice=["Hi"])
    page.fill("#prompt", "Hello")
    with suspended(server.runner):
        page.click("Send", times=2)
        page.send("Too early")
    page.wait_for_answer()
    assert page.text(".user, .said") == "Hello Hi"
    assert len(page.sent()) == 1
    assert page.draft() == "Too early"


@pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_sending_scrolls_to_the_new_turn(server, page, size):
    page.resize(*size)
    page.visit(server)
    page.ask("Hello", MANY_LINES)
    page.run("document.getElementById('messages').scrollTop = 0")
    page.run("document.getElementById('composer').scrollIntoView()")
    page.ask("And then?", "That is all.")
    assert page.each(".user", IS_IN_SIGHT) == [False, True]
    assert page.each(".said", IS_IN_SIGHT)[-1]


def test_a_reader_who_scrolls_up_during_an_answer_is_left_there(server, page):
    page.visit(server)
    page.ask("Hello", MANY_LINES)
    page.steer(guided_choice=["That is all."])
    with suspended(server.runner):
        page.send("And then?")
        page.run("document.getElementById('messages').scrollTop = 0")
    page.wait_for_answer(2)
    assert page.each(".user", IS_IN_SIGHT) == [True, False]


@pytest.mark.parametrize("temperature", ["", "-1"])
def test_stop_works_whatever_the_temperature_field_holds(server, page, temperature):
    page.visit(server)
    with suspended(server.runner):
        page.send("Hello")
        page.wait_for(".sequence.prefill")
        page.fill("#temperature", temperature)
        page.click("Stop")
        page.wait_until(lambda: not server.http.get("/live").json()["sequences"], "#sequences")
        page.wait_for(".assistant", "Stopped.")


def test_an_empty_temperature_means_the_servers_default(server, page):
    page.visit(server)
    page.fill("#temperature", "")
    page.ask("Hello", "Hi")
    assert "temperature" not in page.sent()[0]


def test_a_new_chat_ends_the_answer_and_forgets_the_turns(roomy, page):
    page.visit(roomy)
    page.steer(**ENDLESS)
    page.send("Hello")
    page.wait_for(".said")
    page.click("New chat")
    page.wait_until(lambda: not roomy.http.get("/live").json()["sequences"], "#sequences")
    page.ask("Afresh", "Hi")
    assert page.sent()[-1]["messages"] == [{"role": "user", "content": "Afresh"}]
    page.reload()
    assert page.text(".user, .said") == "Afresh Hi"


def test_an_answer_that_reaches_the_limit_says_so(roomy, page):
    page.visit(roomy)
    page.steer(**WORDS)
    usage = page.ask_for_many_tokens(roomy, 2048)
    assert "Cut off at 2,048 tokens" in page.text(".assistant")
    assert usage.startswith("2,048 tokens")


def test_an_answer_that_fills_the_context_says_so_and_offers_a_new_chat(server, page):
    page.visit(server)
    page.steer(**WORDS)
    page.ask("word " * 190)
    assert "Cut off: the model's context is full" in page.text(".assistant")
    page.click("Start a new chat")
    assert not page.text(".user, .said")


def test_a_message_that_no_longer_fits_can_be_sent_in_a_new_chat(server, page, tmp_path):
    page.visit(server)
    page.ask("word " * 190, "Hi")
    question = "Now that you have read it all, what do you make of it?"
    page.send(question)
    assert page.wait_for(".error") == "With this message, the chat is too long for the model."
    page.screenshot(tmp_path / "full.png")
    page.click("Send it in a new chat")
    page.wait_for_answer()
    assert page.text(".user, .said") == f"{question} Hi"
    assert page.sent()[-1]["messages"] == [{"role": "user", "content": question}]


def test_a_message_that_is_too_long_by_itself_can_be_edited(server, page):
    page.visit(server)
    page.send("word " * 400)
    page.wait_for(".error", "the model's context is 1024")
    page.click("Edit")
    assert page.draft() == "word " * 400
    assert not page.text(".user")


def test_a_reload_keeps_the_chat_the_draft_and_the_settings(server, page):
    page.visit(server)
    page.fill("#seed", "7")
    page.ask("Hello", "**Hi**")
    page.fill("#prompt", "And th")
    before = page.text("#messages")
    page.reload()
    assert page.text("#messages") == before
    assert page.draft() == "And th"

    page.ask("And then?", "Nothing")
    assert [message["content"] for message in page.sent()[-1]["messages"]] == ["Hello", "**Hi**", "And then?"]
    assert page.sent()[-1]["seed"] == 7


def test_a_reload_keeps_an_unfinished_answer_and_says_that_it_is_unfinished(roomy, page):
    page.visit(roomy)
    page.steer(**ENDLESS)
    page.send("Hello")
    so_far = page.wait_for(".said")
    page.reload()
    assert page.text(".said").startswith(so_far)
    assert "Interrupted when the page was left or reloaded" in page.text(".assistant")

    page.steer(guided_choice=["Hi"])
    page.click("Retry")
    page.wait_for_answer()
    assert page.text(".user, .said") == "Hello Hi"
