"""How the page shows text: a model's as Markdown, and everyone else's as it was written."""

import pytest

from support import tiny
from support.page import ENDLESS
from support.processes import Server

pytestmark = pytest.mark.slow
CODE = 'if a < b:\n    print("<b>", a * b * 2)'
MARKUP = "<img src=x onerror='window.ran=1'><b>bold</b><script>window.ran=1</script>"
ARABIC = "مرحبا بالعالم!"


def test_an_answer_is_markdown(server, page):
    page.visit(server)
    answer = f"# Title\n\nCall **this** `now`:\n\n```python\n{CODE}\n```\n\n3. c\n4. d\n\n| x |\n| -: |\n| 1 |"
    page.ask("Some code, please", answer)
    assert "```" not in page.text(".said")
    assert page.text(".said pre") == CODE
    assert page.each(".said code", "getComputedStyle(node).fontFamily.endsWith('monospace')") == [True, True]
    assert page.each(".said :is(h1, strong, li, td)", "node.innerText") == ["Title", "this", "c", "d", "1"]
    assert page.each(".said ol", "node.start") == [3]

    page.ask("Thanks", "Welcome")
    assert page.sent()[1]["messages"][1] == {"role": "assistant", "content": answer}


@pytest.mark.parametrize("is_secure", [True, False])
def test_a_button_copies_the_code(server, page, is_secure):
    page.visit(server)
    if not is_secure:
        page.run("delete Navigator.prototype.clipboard")  # as over plain HTTP from another host
    code = f"{CODE}  # {is_secure}"
    page.ask("Some code, please", f"Here:\n\n```python\n{code}\n```")
    page.click("Copy")
    page.wait_for(".said button", "Copied")
    page.fill("#prompt", "")
    page.command("paste")
    assert page.draft() == code


def test_finished_blocks_stay_as_they_are_while_the_answer_goes_on(roomy, page):
    page.visit(roomy)
    page.steer(**ENDLESS | {"guided_regex": "```\nprint\\(1\\)\n```\n\n" + ENDLESS["guided_regex"]})
    page.send("Some code, please")
    after_code = ".said .block + .block p"  # the first two backticks are a paragraph too, until the third arrives
    so_far = page.wait_for(after_code)
    page.run("getSelection().selectAllChildren(document.querySelector('.said pre'))")
    page.wait_until(lambda: len(page.text(after_code)) > len(so_far) + 500, ".said")
    assert page.run("getSelection().toString().trim()") == "print(1)"


def test_nothing_in_an_answer_runs_or_is_fetched(server, page):
    page.visit(server)
    links = "[run](javascript:window.ran=1) [data](data:text/html,x) ![picture](/picture.png) [site](/version)"
    page.ask("Hello", f"{MARKUP}\n\n<div>block</div>\n\n{links}")
    assert page.each(".said p", "node.innerText") == [MARKUP, "<div>block</div>", "run data picture site"]
    assert page.each(".said a", "node.getAttribute('href')") == [None, None, "/picture.png", "/version"]
    assert page.each(".said a[href]", "[node.target, node.rel]") == [["_blank", "noopener noreferrer"]] * 2
    assert page.run("[window.ran, document.querySelector('img, #messages b')]") == [None, None]
    for request in page.requests():
        assert request["url"].startswith((server.url, "data:")) and "picture" not in request["url"]


@pytest.mark.soak
def test_an_answer_that_is_nested_too_deeply_is_shown_as_it_is(roomy, page):
    page.visit(roomy)
    (quote,) = tiny.byte_tokenizer().encode(">")
    page.steer(logit_bias={quote: 100}, max_tokens=6000)
    page.ask_for_many_tokens(roomy, 6000)
    assert page.text(".said") == ">" * 6000
    page.reload()
    assert page.text(".said") == ">" * 6000


def test_what_a_user_writes_stays_text(server, page):
    page.visit(server)
    question = f"# **Not** `Markdown`\n  {MARKUP}"
    page.ask(question, "Hi")
    assert page.each(".user", "[node.innerText, node.childElementCount]") == [[question, 0]]


def test_each_text_runs_in_its_own_direction(server, page):
    def directions(selector):
        return page.each(selector, "getComputedStyle(node).direction")

    page.visit(server)
    page.fill("#prompt", ARABIC)
    assert directions("#prompt") == ["rtl"]
    page.ask(ARABIC, f"{ARABIC}\n\n```\n# {ARABIC}\nx = 1\n```\n\n- {ARABIC}\n\nHello, world!")
    assert directions(".user") == ["rtl"]
    assert directions(".said :is(p, pre, li)") == ["rtl", "ltr", "rtl", "ltr"]


def test_a_thought_is_shown_apart_from_the_answer(checkpoint, page):
    with Server(checkpoint(), "--reasoning_parser", "deepseek-r1") as server:
        page.visit(server)
        (letter,) = tiny.byte_tokenizer().encode("a")
        page.steer(logit_bias={letter: 100}, max_tokens=5)
        page.ask("Hello")
        assert page.text(".thought p") == "aaaaa"
        assert not page.text(".said")


def test_a_model_without_a_chat_template_continues_the_text_as_it_is(tmp_path, page):
    tiny.save("llama", tmp_path / "base")
    (tmp_path / "base/chat_template.jinja").unlink()
    with Server(tmp_path / "base") as server:
        page.visit(server)
        page.ask("Once upon", f"a *time*\n\n    {MARKUP}")
        assert page.text(".said") == f"a *time*\n\n    {MARKUP}"
        assert page.sent()[0]["prompt"] == "Once upon"
