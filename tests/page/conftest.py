"""The page in a real browser. Each test leaves a screenshot of how it ended in its temporary folder."""

import pytest

from support import tiny
from support.browser import Browser
from support.page import Page
from support.processes import Server


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture
def page(browser, tmp_path):
    page = Page(browser)
    try:
        yield page
        page.screenshot(tmp_path / "end.png")
        assert not page.heard("Runtime.exceptionThrown")
        assert not [logged for logged in page.heard("Log.entryAdded") if logged["entry"]["source"] == "security"]
    finally:
        page.close()


@pytest.fixture(scope="session")
def shared_server(checkpoint):
    """Its context is 1,024 tokens, and a token is a byte."""
    flags = "--decoding_type", "NGram", "--max_batch_size", 2, "--kv_cache_max_tokens", 4096
    with Server(checkpoint(), *flags, "--served_model_name", "some-publisher/A-Model-With-A-Long-Name-135M") as server:
        yield server


@pytest.fixture
def server(shared_server):
    """With no step of an earlier test in flight, so that a test can suspend its runner and still be scheduled."""
    shared_server.complete(prompt="a", max_tokens=1).raise_for_status()
    return shared_server


@pytest.fixture(scope="session")
def roomy_checkpoint(tmp_path_factory):
    """Its context is so long that an answer without a limit outlasts any test."""
    folder = tmp_path_factory.mktemp("roomy")
    tiny.save_random("llama", tiny.SHAPE | {"max_position_embeddings": 400_000}, folder)
    return folder


@pytest.fixture(scope="session")
def roomy(roomy_checkpoint):
    with Server(roomy_checkpoint) as server:
        yield server
