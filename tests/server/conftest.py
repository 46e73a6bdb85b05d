import anthropic
import openai
import pytest

from support.processes import Server


@pytest.fixture(scope="session")
def plain(checkpoint):
    """A server on a tiny model, for tests that leave it as they found it."""
    with Server(checkpoint(), "--allow_request_chat_template", "--keep_alive_interval", 0.2) as server:
        yield server


@pytest.fixture(scope="session")
def thinker(checkpoint):
    """The same, but every answer begins as a thought, which a random model never ends by itself."""
    flags = "--reasoning_parser", "deepseek-r1", "--tool_parser", "deepseek_v3", "--allow_request_chat_template"
    with Server(checkpoint(), *flags) as server:
        yield server


@pytest.fixture
def oai():
    return lambda server: openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@pytest.fixture
def claude():
    return lambda server: anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, timeout=120)
