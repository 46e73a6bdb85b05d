"""What a request gets where it says nothing: the checkpoint's sampling parameters, and a seed."""

import json
import logging
import shutil

import pytest

from actors_engine import ConfigError, SamplingParams
from actors_engine.protocol.config.engine import EngineConfig, parse_options
from actors_engine.server.checkpoint.generation_config import read_generation_config
from support.cluster import lender, routed
from support.in_process import served
from support.local import generate, local_llm

SUGGESTED = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "repetition_penalty": 1.5}
SEEDED = {"seed": 1, "max_tokens": 24, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(checkpoint, tmp_path_factory):
    folder = shutil.copytree(checkpoint(), tmp_path_factory.mktemp("models") / "with_defaults")
    (folder / "generation_config.json").write_text(json.dumps(SUGGESTED | {"do_sample": True, "max_new_tokens": 9}))
    return folder


def outputs(model, *requests, **options):
    return generate(model, [("Hi", SamplingParams(**SEEDED | params)) for params in requests], **options).outputs


def test_a_checkpoints_defaults_fill_what_a_request_leaves_unset_only_if_asked(model, checkpoint, caplog):
    greedy, suggested, hotter = outputs(checkpoint(), {}, SUGGESTED, SUGGESTED | {"temperature": 2})
    assert greedy != suggested != hotter
    assert "sampling defaults" not in caplog.text
    assert outputs(model, {}) == [greedy]
    assert "not used: temperature 0.6, top_k 20, top_p 0.9, repetition_penalty 1.5, max_new_tokens 9; to" in caplog.text
    with caplog.at_level(logging.INFO, "actors_engine"):
        assert outputs(model, {}, {"temperature": 2}, generation_config="auto") == [suggested, hotter]
    assert "which are used: temperature 0.6" in caplog.text
    assert outputs(model, {}, generation_config="auto", override_generation_config={"temperature": 2}) == [hotter]
    assert outputs(checkpoint(), {}, override_generation_config=SUGGESTED) == [suggested]


async def test_they_replace_the_defaults_of_http(model):
    async def text(server, **fields):
        reply = await server.http.post("/v1/completions", json={"prompt": "Hi", **SEEDED, **fields})
        return reply.json()["choices"][0]["text"]

    async with served(model) as plain, served(model, generation_config="auto") as auto:
        assert await text(auto) == await text(plain, **SUGGESTED) != await text(plain)
        assert await text(plain) == await text(plain, temperature=1) != await text(plain, temperature=0)
        reply = (await auto.http.post("/v1/responses", json={"input": "Hi", "ignore_eos": True})).json()
    assert (reply["temperature"], reply["top_p"], reply["usage"]["output_tokens"]) == (0.6, 0.9, 9)


async def test_a_router_has_them_from_its_servers(model):
    secret = "only for this test"
    runtime = lender(model, cluster_secret=secret, generation_config="auto")
    async with routed([], [runtime], secret) as router:
        assert router.input_processor.model.sampling_defaults.as_params() == SUGGESTED | {"max_tokens": 9}


def test_a_script_can_ask_for_them(model):
    with local_llm(model, generation_config="auto") as llm:
        assert llm.get_default_sampling_params() == SamplingParams(**SUGGESTED, max_tokens=9)


def test_a_bad_default_stops_only_the_start_that_would_use_it(tmp_path):
    def read(choice):
        config = parse_options(EngineConfig, {"model": "m", "generation_config": choice})
        return read_generation_config(tmp_path, config).sampling_defaults.given()

    (tmp_path / "generation_config.json").write_text('{"top_p": 7}')
    assert read("none") == {}
    with pytest.raises(ConfigError, match=r"generation_config\.json of m cannot be used \(top_p: must be a number"):
        read("auto")


def test_the_engines_seed_repeats_a_run_whose_requests_differ(checkpoint):
    def run(**options):
        return outputs(checkpoint(), *[{"temperature": 1, "seed": seed} for seed in (None, None, 5)], **options)

    first, second, seeded = run(seed=0)
    assert first != second
    assert run(seed=0) == [first, second, seeded]
    other_first, _, other_seeded = run(seed=1)
    assert (other_first != first, other_seeded) == (True, seeded)
    assert run()[0] != run()[0]
