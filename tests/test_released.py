"""What was written or stored for a release works in every later one. Add to `released/`, but never change it."""

import shutil
import subprocess
from pathlib import Path

import pytest

from actors_engine.server.cli.options import read_options
from actors_engine.server.cli.router_file import read_router_file
from support import SMOLLM
from support.processes import COMMAND
from support.surface import RELEASED, RELEASED_HTTP, served_surface, surface

FOLDER = Path(__file__).with_name("released")


def assert_unchanged(path, current):
    released = set(path.read_text().splitlines())
    assert not released - current, "programs rely on these"
    assert not current - released, "if these are meant to last, run `PYTHONPATH=tests python -m support.surface`"


def test_nothing_public_is_lost_or_added_by_accident():
    assert_unchanged(RELEASED, set(surface()))


@pytest.mark.slow
async def test_no_http_field_or_metric_is_lost_or_added_by_accident(checkpoint):
    assert_unchanged(RELEASED_HTTP, await served_surface(checkpoint()))


def test_a_batch_that_was_finished_is_not_run_again(tmp_path):
    output = Path(shutil.copy(FOLDER / "batch-output.jsonl", tmp_path))
    arguments = ["run", SMOLLM, "--input", FOLDER / "batch-input.jsonl", "--output", output]
    done = subprocess.run([COMMAND, *arguments], capture_output=True, text=True, check=True)
    assert "2 of 2 requests are already done" in done.stderr
    assert output.read_bytes() == (FOLDER / "batch-output.jsonl").read_bytes()


def test_a_file_of_options_means_what_it_did():
    config, server = read_options("model", {"file": FOLDER / "options.yaml", "sets": ()})
    assert (config.max_batch_size, config.quantization, config.kv_cache_config.max_tokens) == (64, "int8", 40960)
    assert (config.speculative_config.most_drafts, server.port) == (4, 9000)


def test_a_routers_file_means_what_it_did():
    config, server, _ = read_router_file(FOLDER / "router.yaml", {})
    assert config.servers == [("http://localhost:8002", "GENERATION"), ("http://localhost:8001", "CONTEXT")]
    assert (config.generation_policy, config.max_local_prefill_length, server.port) == ("kv_cache_aware", 64, 9000)
