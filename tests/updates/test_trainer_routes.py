"""What a trainer does over HTTP: it steers the engine, and asks for token ids and logprobs."""

import json

import pytest
import trio

from actors_engine import ConfigError
from actors_engine.actors.scheduler.scheduler import Scheduler
from actors_engine.protocol.config.server import ServerConfig
from actors_engine.server.api.service import ApiService
from actors_engine.server.http.app import create_app
from support.in_process import served, serving
from support.updates import trained_copy, updatable

SAMPLED = {"max_tokens": 6, "seed": 1, "ignore_eos": True}
HELLO = [{"role": "user", "content": "Hi"}]
ROUTES = "update_weights_from_disk", "update_weights", "pause", "resume", "reset_prefix_cache", "sleep", "wake_up"


async def post(server, path, status=200, headers=None, **body):
    response = await server.http.post(path, json=body or None, headers=headers)
    assert response.status_code == status, response.text
    return response.json()


async def events(server, path, **body):
    response = await server.http.post(path, json=body | {"stream": True})
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]


async def test_every_route_and_the_version_in_every_api(checkpoint, tmp_path):
    new = str(trained_copy(checkpoint(), tmp_path / "new"))
    async with (runtime := updatable(checkpoint())).open(), serving(runtime, ServerConfig()) as server:

        async def state():
            paths = "/is_paused", "/is_sleeping", "/weight_version"
            return [value for path in paths for value in (await server.http.get(path)).json().values()]

        await post(server, "/pause?mode=keep&clear_cache=false")
        assert (await post(server, "/update_weights", weight_dir=new))["weight_version"] == "1"
        await post(server, "/sleep?level=2")
        assert await state() == [True, True, "1"] and (await server.http.get("/health")).is_success
        await post(server, "/wake_up?tags=weights")
        await post(server, "/resume")
        await post(server, "/release_memory", tags=["kv_cache"])
        await post(server, "/update_weights_from_disk", model_path=new, weight_version="v2", flush_cache=True)
        await post(server, "/resume_memory")
        assert await post(server, "/reset_prefix_cache") == {"success": True}
        assert await state() == [False, False, "v2"]

        for path, body, complaint in [
            ("/update_weights_from_disk", {}, "model_path"),
            ("/update_weights_from_disk", {"model_path": "a\0"}, "model_path"),
            ("/update_weights_from_disk", {"model_path": "owner/name"}, "there is no folder"),
            ("/update_weights_from_disk", {"model_path": new, "load_format": "pt"}, "load_format"),
            ("/pause?mode=later", {}, "mode"),
            ("/sleep?mode=keep", {}, "mode"),
            ("/sleep?depth=1", {}, "depth"),
        ]:
            assert complaint in (await post(server, path, 400, **body))["message"]
        assert (
            "API key" in (await post(server, "/pause", 403, {"Origin": f"http://127.0.0.1:{server.port}"}))["message"]
        )

        for path, body in [("/v1/completions", {"prompt": "a"}), ("/v1/chat/completions", {"messages": HELLO})]:
            whole, last = (
                await post(server, path, **body, **SAMPLED),
                (await events(server, path, **body, **SAMPLED))[-1],
            )
            assert whole["choices"][0]["weight_version"] == last["choices"][0]["weight_version"] == "v2"
        assert (await post(server, "/v1/responses", input="a", max_output_tokens=2))["weight_version"] == "v2"
        assert (await post(server, "/v1/messages", messages=HELLO, max_tokens=2))["weight_version"] == "v2"

        async with serving(runtime, ServerConfig(api_key="key", host="0.0.0.0")) as guarded:  # it listens on loopback
            await post(guarded, "/resume", 401)
            await post(guarded, "/resume", 200, {"Authorization": "Bearer key"})


async def test_a_route_cancels_what_runs_or_waits_for_it_as_it_is_told(checkpoint, monkeypatch):
    async def ask():
        replies.append(await post(server, "/v1/completions", prompt="a", **SAMPLED))

    # So that a request is still there when the route acts, nothing runs before that.
    plan = Scheduler._plan
    monkeypatch.setattr(Scheduler, "_plan", lambda scheduler: scheduler._gate.is_awaited and plan(scheduler))
    replies = []
    new = {"model_path": str(checkpoint())}
    async with (runtime := updatable(checkpoint())).open(), serving(runtime, ServerConfig()) as server:
        for path, body, expected in [
            ("/update_weights_from_disk", new, "length"),
            ("/update_weights_from_disk", new | {"abort_all_requests": True}, "cancelled"),
            ("/pause", {}, "cancelled"),
            ("/pause?mode=wait", {}, "length"),
            ("/pause", {"wait_for_inflight_requests": True}, "length"),
        ]:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(ask)
                while not runtime.system.scheduler.sequences:
                    await trio.lowlevel.checkpoint()
                await post(server, path, **body)
            assert replies.pop()["choices"][0]["finish_reason"] == expected, (path, body)
            await post(server, "/resume")


def test_beyond_loopback_it_does_not_start_without_a_key(checkpoint, monkeypatch):
    monkeypatch.delenv("ACTORS_ENGINE_API_KEY", raising=False)
    options = ServerConfig(host="0.0.0.0")
    with pytest.raises(ConfigError, match=r"enable_weight_updates .* set api_key"):
        create_app(ApiService(updatable(checkpoint()), options), options)


async def test_the_routes_are_off_unless_asked_for(checkpoint):
    async with served(checkpoint()) as server:
        for route in ROUTES:
            assert "--enable_weight_updates" in (await post(server, f"/{route}", 403))["message"]
        assert (
            "max_logprobs is 20"
            in (await post(server, "/v1/completions", 400, prompt="a", prompt_logprobs=21))["message"]
        )


async def test_scoring_a_sampled_reply_as_a_prompt_gives_its_logprobs(checkpoint):
    async with served(checkpoint(), max_logprobs=100) as server:
        asked = {"prompt": "Hello", "logprobs": 100, "return_token_ids": True, "return_tokens_as_token_ids": True}
        (sampled,) = (await post(server, "/v1/completions", **asked, **SAMPLED))["choices"]
        prompt, tokens, logprobs = sampled["prompt_token_ids"], sampled["token_ids"], sampled["logprobs"]
        assert prompt == server.service.runtime.tokenizer.encode("Hello", True) and "weight_version" not in sampled
        assert logprobs["tokens"] == [f"token_id:{token}" for token in tokens]

        scoring = {"prompt": prompt + tokens, "max_tokens": 0, "prompt_logprobs": 100}
        scored, twin = (await post(server, "/v1/completions", **scoring, n=2))["choices"]
        assert scored["prompt_logprobs"] == twin["prompt_logprobs"] and scored["prompt_logprobs"][0] is None
        positions = scored["prompt_logprobs"][len(prompt) :]
        again = [{f"token_id:{token}": entry["logprob"] for token, entry in best.items()} for best in positions]
        assert again == logprobs["top_logprobs"] and min(map(len, again)) >= 100
        assert [best[str(token)]["logprob"] for token, best in zip(tokens, positions, strict=True)] == logprobs[
            "token_logprobs"
        ]

        chunks = [event["choices"][0] for event in await events(server, "/v1/completions", **asked, **SAMPLED)]
        assert [chunk.get("prompt_token_ids") for chunk in chunks] == [prompt] + [None] * (len(chunks) - 1)
        assert [token for chunk in chunks for token in chunk["token_ids"]] == tokens
        for more in ({"stream": True}, {"echo": True, "logprobs": 1}):
            assert (await post(server, "/v1/completions", 400, **scoring, **more))["param"] == "prompt_logprobs"


async def test_a_chat_names_its_prompt_once(checkpoint):
    async with served(checkpoint()) as server:
        asked = {
            "messages": HELLO,
            "n": 2,
            "logprobs": True,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        reply = await post(server, "/v1/chat/completions", **asked, **SAMPLED, prompt_logprobs=0)
        prompt = reply["prompt_token_ids"]
        assert prompt == (await post(server, "/tokenize", messages=HELLO))["tokens"]
        assert [list(best) for best in reply["prompt_logprobs"][1:]] == [[str(token)] for token in prompt[1:]]
        for choice in reply["choices"]:
            spelt = [entry["token"] for entry in choice["logprobs"]["content"]]
            assert len(spelt) == 6 and spelt == [f"token_id:{token}" for token in choice["token_ids"]]
        first, *others = await events(server, "/v1/chat/completions", **asked, **SAMPLED)
        assert first["prompt_token_ids"] == prompt and not any("prompt_token_ids" in event for event in others)
