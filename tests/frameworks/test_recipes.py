"""The manual's recipes for clients, taken from its page."""

import re
import shutil
from pathlib import Path

import pytest

from support import SMOLLM
from support.processes import Server

pytestmark = pytest.mark.soak
PAGE = Path(__file__).parents[2] / "docs/clients.md"
CODEX = "@openai/codex@0.177.3"


@pytest.fixture(scope="module")
def server():
    with Server(SMOLLM) as server:
        yield server
        assert not re.search("status=[45]0|unknown field", server.log)


def blocks(heading, server):
    """The code in a section, by its language."""
    section = PAGE.read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return dict(re.findall(r"```(\w+)\n(.*?)```", section.replace("http://localhost:8000", server.url), re.DOTALL))


@pytest.mark.skipif(not shutil.which("npm"), reason="Codex is installed with npm")
def test_codex(run, environment, server, tmp_path):
    run("npm", "install", "--no-audit", "--no-fund", "--no-update-notifier", "--prefix", environment, CODEX)
    recipe = blocks("Codex", server)
    (tmp_path / "config.toml").write_text(recipe["toml"])
    command = recipe["sh"].replace("codex", str(environment / "node_modules/.bin/codex"))
    assert run("sh", "-c", command, CODEX_HOME=str(tmp_path)).strip()
    assert re.search("POST /v1/responses .*status=200", server.log)


def test_claude_codes_requests(run, server):
    first, second = run("python", "-c", blocks("Claude Code", server)["python"]).splitlines()
    assert second.startswith("1 computed") and first != second


def test_langchain(run, server):
    city, answer = run("python", "-c", blocks("LangChain", server)["python"]).split("\n", 1)
    assert city.startswith("name='Paris") and "Ada" in answer


def test_lm_eval(run, server, tmp_path):
    recipe = blocks("lm-eval", server)
    (tmp_path / "capitals.yaml").write_text(recipe["yaml"])
    (tmp_path / "capitals.jsonl").write_text(recipe["json"])
    assert re.search(r"capitals.*\|acc *\|.\s*\| *1\|", run("sh", "-c", recipe["sh"], folder=tmp_path))
