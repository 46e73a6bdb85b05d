"""The page in front of a server that has an API key."""

import pytest

from support.page import Page
from support.processes import Server

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror='window.ran=1'><b>bold</b>"


@pytest.fixture(scope="module")
def locked(checkpoint):
    with Server(checkpoint(), "--api_key", "sesame", "--served_model_name", MARKUP) as server:
        yield server


def test_a_key_is_refused_only_after_it_has_been_tried(locked, page, tmp_path):
    page.open(locked.url)
    assert "not accepted" not in page.wait_for("#lock", "needs its API key")
    page.enter("#key", "wrong")
    page.wait_for("#lock", "That key was not accepted")
    page.screenshot(tmp_path / "refused.png")
    assert not page.text("#model")

    page.enter("#key", "sesame")
    assert page.wait_for("#model") == MARKUP
    assert not page.text("#lock")
    page.ask("Hello", answer="Hi")


def test_a_key_is_kept_for_its_tab_and_no_other(locked, page, browser):
    page.open(locked.url)
    page.wait_for("#lock")
    page.enter("#key", "sesame")
    page.wait_for("#status", "live")
    page.reload()
    assert page.wait_for("#lock, #model") == MARKUP

    other = Page(browser)
    other.open(locked.url)
    assert "needs its API key" in other.wait_for("#lock, #model")
    other.close()


def test_the_page_works_where_storage_is_blocked(locked, page):
    blocked = "Object.defineProperty(window, 'sessionStorage', {get() { throw new DOMException('denied'); }})"
    page.call("Page.addScriptToEvaluateOnNewDocument", source=blocked)
    page.open(locked.url)
    page.wait_for("#lock")
    page.enter("#key", "sesame")
    page.wait_for("#status", "live")
    page.ask("Hello", answer="Hi")
