"""How users name adapters: in options, over HTTP, in Python and in batch files. And what is refused."""

import contextlib
import gc
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from actors_engine import LLM, ConfigError, LoraConfig, LoRARequest, RequestError, SamplingParams
from actors_engine.protocol.config.engine import EngineConfig, parse_options
from actors_engine.protocol.config.server import ChatConfig, ServerConfig
from actors_engine.protocol.marks import Mark
from actors_engine.server.api.service import ApiService
from actors_engine.server.checkpoint import adapter_config
from actors_engine.server.cli import options as cli
from actors_engine.server.cli.batch import run_batch
from actors_engine.server.engine.params import RequestOptions
from actors_engine.server.http.app import create_app
from support.adapters import TENSORS, by_path, complete_each, edited, write_adapter
from support.cluster import lender, routed
from support.in_process import serving
from support.local import complete, local_runtime

PROMPT = "The same prompt, long enough to fill a block of the cache."
GREEDY = SamplingParams(max_tokens=6, ignore_eos=True, logprobs=1)
BODY = {"prompt": PROMPT, "max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": 1}
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
QUERIES = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = f"{QUERIES}.lora_A.weight", f"{QUERIES}.lora_B.weight"


@pytest.fixture(scope="module")
def sql(checkpoint, tmp_path_factory):
    return write_adapter(checkpoint(), tmp_path_factory.mktemp("adapters") / "sql", 1)


@pytest.fixture(scope="module")
def poems(checkpoint, sql):
    return write_adapter(checkpoint(), sql.with_name("poems"), 2)


@contextlib.asynccontextmanager
async def server_with(model, *modules, **server_options):
    runtime = local_runtime(model, enable_lora=True, lora_modules=[f"{path.name}={path}" for path in modules])
    async with runtime.open(), serving(runtime, ServerConfig(**server_options)) as server:
        yield server


async def ask(server, **fields):
    """The reply's model, its logprobs, and how much of the prompt was cached."""
    response = await server.http.post("/v1/completions", json=BODY | fields)
    assert response.status_code == 200, response.text
    reply = response.json()
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return reply["model"], reply["choices"][0]["logprobs"]["token_logprobs"], cached


async def refusal(server, path="/v1/completions", headers=None, **fields):
    body = BODY | fields if path == "/v1/completions" else fields
    response = await server.http.post(path, json=body, headers=headers)
    return response.status_code, response.json()["error"]["message"]


async def listed(server):
    return [(card["id"], card.get("parent")) for card in (await server.http.get("/v1/models")).json()["data"]]


async def test_the_model_field_chooses_an_adapter_with_a_cache_of_its_own(checkpoint, sql, poems):
    async with server_with(checkpoint(), sql, poems) as server:
        assert await listed(server) == [("llama", None), ("sql", "llama"), ("poems", "llama")]
        assert (await server.http.get("/v1/models/poems")).json()["id"] == "poems"
        first = [await ask(server, model=name) for name in ("llama", "sql", "poems")]
        assert [(name, cached) for name, _, cached in first] == [("llama", 0), ("sql", 0), ("poems", 0)]
        assert len({tuple(logprobs) for _, logprobs, _ in first}) == 3
        assert await ask(server, model="sql") == ("sql", first[1][1], len(PROMPT) - 1)
        assert (await ask(server))[:2] == first[0][:2]

        digest = server.service.runtime.input_processor.adapters.by_name["sql"].digest
        assert (await ask(server, cache_salt=f"{digest}/"))[1:] == (first[0][1], 0)
        for request in ({"lora_name": "sql"}, {"lora_name": "any", "lora_int_id": 3, "lora_path": str(sql)}):
            assert (await ask(server, model="llama", lora_request=request))[1] == first[1][1]

        turn = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        response = {"input": "Hi", "max_output_tokens": 16}
        for path, body in {"/v1/chat/completions": turn, "/v1/messages": turn, "/v1/responses": response}.items():
            assert (await server.http.post(path, json=body | {"model": "sql"})).json()["model"] == "sql"
            assert _last_adapter(server).digest == digest
            assert (await refusal(server, path, **body, model="other"))[0] == 404
        assert await refusal(server, model=["sql"]) == (
            404,
            "there is no model ['sql'] here; use one of: llama, sql, poems",
        )
        assert (await refusal(server, model="sql", lora_request={"lora_name": "poems"}))[0] == 400
        assert (await refusal(server, lora_request={"lora_name": "other"}))[0] == 400

        elsewhere = {"lora_name": "x", "lora_path": str(sql.parent)}
        for status, message in [
            await refusal(server, lora_request=elsewhere),
            await refusal(server, LOAD, **elsewhere),
            await refusal(server, UNLOAD, lora_name="sql"),
        ]:
            assert status == 403 and "--allow_runtime_lora_updating" in message
        with pytest.raises(ConfigError, match="beyond loopback"):
            create_app(server.service, ServerConfig(host="0.0.0.0", allow_runtime_lora_updating=True))
        with pytest.raises(ConfigError, match="an adapter has the model's name"):
            ApiService(server.service.runtime, ChatConfig(served_model_name="sql")).describe()


def _last_adapter(server):
    return [join for step in server.service.runtime.runner.steps for join in step.joins][-1].prompt.adapter


async def test_adapters_are_loaded_replaced_and_unloaded_while_it_serves(checkpoint, sql, poems, tmp_path):
    async with server_with(checkpoint(), allow_runtime_lora_updating=True) as server:
        runtime = server.service.runtime
        copies = Path(runtime.config.lora_config.lora_cache_dir)
        trained = shutil.copytree(sql, tmp_path / "trained")
        load = {"lora_name": "policy", "lora_path": str(trained)}
        assert (await server.http.post(LOAD, json=load)).text.startswith("Success")
        _, old, _ = await ask(server, model="policy")
        accepted = runtime.input_processor.admit(PROMPT, GREEDY, RequestOptions(lora_request=LoRARequest("policy")))

        shutil.copy(poems / TENSORS, trained)
        assert (await ask(server, model="policy"))[1] == old
        assert "load_inplace" in (await refusal(server, LOAD, **load))[1]
        assert (await refusal(server, LOAD, **load | {"lora_path": str(tmp_path), "load_inplace": True}))[0] == 400
        assert (await refusal(server, LOAD, **load | {"lora_name": "llama"}))[0] == 400
        assert (await ask(server, model="policy"))[1] == old
        await server.http.post(LOAD, json=load | {"load_inplace": True})
        _, new, cached = await ask(server, model="policy")
        assert new != old and cached == 0
        assert (await ask(server, lora_request={"lora_name": "p", "lora_path": str(poems)}))[1] == new
        from_a_page = {"Origin": f"http://127.0.0.1:{server.port}"}
        assert (await refusal(server, headers=from_a_page, lora_request=load))[0] == 403

        await server.http.post(UNLOAD, json={"lora_name": "policy"})
        assert await listed(server) == [("llama", None)]
        assert (
            (await refusal(server, model="policy"))[0] == (await refusal(server, UNLOAD, lora_name="policy"))[0] == 404
        )
        deltas = [delta async for news in runtime.submit(accepted.submits) for _, delta in news]
        assert [score.logprob for delta in deltas for score in delta.logprobs] == old
    assert not copies.exists()


async def test_a_path_is_read_again_when_it_changes_and_unused_copies_are_deleted(
    checkpoint, sql, poems, tmp_path, monkeypatch
):
    async with (
        runtime := local_runtime(checkpoint(), max_cpu_loras=1, lora_config={"lora_cache_dir": tmp_path})
    ).open():
        choose = runtime.input_processor.adapters.choose
        trained = shutil.copytree(sql, tmp_path / "trained")
        first = choose(by_path(trained))
        shutil.copy(poems / TENSORS, tmp_path)
        (tmp_path / TENSORS).replace(trained / TENSORS)
        second = choose(by_path(trained))
        shutil.rmtree(trained)
        assert first != second == choose(by_path(trained)) == choose(LoRARequest("trained"))

        del second
        gc.collect()
        third = choose(by_path(edited(sql, tmp_path / "stronger", lora_alpha=9)))
        assert {file.stem for file in tmp_path.glob("actors-engine-lora-*/*")} == {first.digest, third.digest}
        assert first != third

        # The last request of an adapter ends while the folder is being cleared.
        def ending_halfway(folder):
            for file in sorted(iterdir(folder), reverse=True):
                yield file
                if file.stem == digest:
                    holders.clear()

        iterdir = Path.iterdir
        digest = first.digest
        holders = [first]
        del first
        monkeypatch.setattr(Path, "iterdir", ending_halfway)
        runtime.input_processor.adapters.unload("any")
        assert len(list(tmp_path.glob(f"*/{digest}.*"))) == 2


FORKING = """
import contextlib, os, sys
from actors_engine.protocol.config.engine import EngineConfig
from actors_engine.server.engine.adapters_at_start import AdaptersAtStart

stack = contextlib.ExitStack()
adapters = AdaptersAtStart(EngineConfig(model="any", enable_lora=True))
adapters.make_folder(stack)
if not os.fork():
    sys.exit()
os.wait()
with stack:
    assert os.path.isdir(adapters.config.lora_config.lora_cache_dir)
"""


@pytest.mark.slow
def test_the_copies_outlive_a_forked_child():
    subprocess.run([sys.executable, "-c", FORKING], check=True)


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()}


def one_value(value, dtype):
    factor = torch.zeros(84, 4, dtype=dtype)
    factor[-1, -1] = value
    return {"tensors": lambda tensors: tensors | {B: factor}}


BAD = [
    ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
    ({"use_dora": True}, "use_dora is set"),
    ({"modules_to_save": ["lm_head"]}, "modules_to_save is set"),
    ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens is set"),
    ({"bias": "all"}, "bias is 'all'"),
    ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights is 'pissa_niter_4'"),
    ({"r": 0}, r"\$\.r"),
    ({"lora_alpha": float("nan")}, r"\$\.lora_alpha"),
    ({"r": 5}, "gives that matrix rank 5"),
    ({"alpha_pattern": {"(": 1}}, "not a regular expression"),
    ({"alpha_pattern": {"((a{99}){99}){99}": 1}}, "nested count"),
    ({"notes": "x" * 2**20}, "more than 1048576 bytes"),
    ({"tensors": lambda tensors: {}}, "has no tensors"),
    ({"tensors": lambda tensors: {A: tensors[A]}}, "lacks .*q_proj.lora_B.weight"),
    ({"tensors": lambda tensors: tensors | {A: torch.ones(4, 85)}}, r"is for another model .*q_proj.*\[84, 84\] here"),
    ({"tensors": lambda tensors: tensors | {B: torch.ones(())}}, "is for another model"),
    ({"tensors": lambda tensors: tensors | {A: tensors[A].int()}}, "lora_A.weight in I32"),
    ({"tensors": lambda tensors: {A: torch.ones(65, 84), B: torch.ones(84, 65)}, "r": 65}, "max_lora_rank is 64"),
    (one_value(torch.nan, torch.float32), "NaN or an infinity in .*q_proj.lora_B"),
    (one_value(torch.inf, torch.bfloat16), "NaN or an infinity in .*q_proj.lora_B"),
    (one_value(-torch.inf, torch.float16), "NaN or an infinity in .*q_proj.lora_B"),
    ({"tensors": renamed("layers.1.", "layers.2.")}, "targets model.layers.2.mlp.down_proj"),
    ({"tensors": renamed("q_proj.lora_A.weight", "q_proj.lora_magnitude_vector")}, "tensor .*lora_magnitude_vector"),
]


async def test_a_bad_adapter_is_refused_by_name(checkpoint, sql, tmp_path, caplog, monkeypatch):
    pickled = edited(sql, tmp_path / "pickled")
    (pickled / TENSORS).rename(pickled / "adapter_model.bin")
    cut = edited(sql, tmp_path / "cut")
    (cut / TENSORS).write_bytes((sql / TENSORS).read_bytes()[:-1])
    cases = [(edited(sql, tmp_path / str(number), **edits), words) for number, (edits, words) in enumerate(BAD)]
    cases += [(pickled, "is a pickle"), (cut, "cannot be read"), (tmp_path / "none", "there is no folder")]
    cases += [(checkpoint(), "has no adapter_config.json"), (sql / TENSORS, "as the file .* name the folder")]
    async with (runtime := local_runtime(checkpoint(), enable_lora=True)).open():
        choose = runtime.input_processor.adapters.choose
        for folder, words in cases:
            with pytest.raises(RequestError, match=words):
                choose(by_path(folder))
        assert not any(Path(runtime.config.lora_config.lora_cache_dir).iterdir())

        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            choose(by_path(edited(sql, tmp_path / str(dtype), **one_value(torch.finfo(dtype).min, dtype))))
        good = choose(by_path(edited(sql, tmp_path / "good")))
        assert not caplog.messages
        odd = edited(sql, tmp_path / "odd", use_novelty=True, unset=None, base_model_name_or_path="owner/other")
        config = odd / "adapter_config.json"
        config.write_text(config.read_text(), "utf-8-sig")
        assert choose(by_path(odd)) == good
        assert "ignored: 'use_novelty' in" in caplog.text and "was trained for 'owner/other'" in caplog.text

        monkeypatch.setattr(adapter_config, "MATCHING_SECONDS", 0.05)
        backtracking = "(.*)" * 9 + r"\9\8\7\6\5\4\3[!?]"
        with pytest.raises(RequestError, match="too long to match"):
            choose(by_path(edited(sql, tmp_path / "slow", alpha_pattern={backtracking: 1})))


def test_every_key_that_peft_writes_is_known(sql):
    known = {*adapter_config.LoraKeys.__struct_fields__, *adapter_config.UNSUPPORTED, *adapter_config.WITHOUT_EFFECT}
    assert json.loads((sql / "adapter_config.json").read_text()).keys() <= known


@pytest.mark.parametrize("beside_its_base", [False, pytest.param(True, marks=pytest.mark.slow)])
async def test_an_adapters_folder_is_served_as_a_model(checkpoint, sql, tmp_path, beside_its_base):
    folder = shutil.copytree(sql, tmp_path / "tuned")
    if beside_its_base:
        shutil.copytree(checkpoint(), folder, dirs_exist_ok=True)
    async with server_with(checkpoint(), sql) as server:
        _, expected, _ = await ask(server, model="sql")
    async with (runtime := local_runtime(folder)).open(), serving(runtime, ServerConfig()) as server:
        assert await listed(server) == [("tuned", None)]
        assert await ask(server, model="anything") == ("tuned", expected, 0)


@pytest.mark.parametrize(
    ("base", "words"), [(None, "names no base model"), ("/no/such/folder", "is an adapter for '/no/such/folder', but")]
)
async def test_an_adapter_whose_base_is_missing_names_a_remedy(sql, tmp_path, base, words):
    with pytest.raises(ConfigError, match=f"{words}.*--lora_modules"):
        async with local_runtime(edited(sql, tmp_path / "tuned", base_model_name_or_path=base)).open():
            pass


def test_the_options_take_vllms_and_tensorrt_llms_spellings(tmp_path):
    def from_flags(*flags):
        read = []
        command = cli.Command("serve", params=cli.engine_flags(lambda: None).__click_params__)
        command.callback = lambda **given: read.append(cli.read_options("m", given)[0])
        command.context_settings["token_normalize_func"] = lambda name: name.replace("-", "_")
        assert CliRunner().invoke(command, flags, catch_exceptions=False).exit_code == 0
        return read[0]

    def from_python(**options):
        return parse_options(EngineConfig, {"model": "m"}, options)

    expected = from_python(enable_lora=True, lora_modules=["a=x y", "b=/p,q=1"], lora_config=LoraConfig(max_loras=2))
    assert expected.lora_config.max_lora_rank == 64
    assert expected == from_python(lora_modules={"a": "x y", "b": Path("/p,q=1")}, max_loras=2)
    assert expected == from_flags("--enable-lora", "--lora-modules", "a=x y", "b=/p,q=1", "--max-loras", "2")
    as_json = '{"name": "b", "path": "/p,q=1", "base_model_name": "m"}'
    assert expected == from_flags(
        "--lora_modules", "a=x y", "--lora_config", "{max_loras: 2}", "--lora_modules", as_json
    )
    assert from_python(lora_config=LoraConfig(lora_dir=[tmp_path], lora_target_modules=["attn_q"])).enable_lora
    assert not from_python(enable_lora=False, max_loras=2).enable_lora and not from_flags().enable_lora


@pytest.mark.slow
async def test_a_batch_file_names_adapters(checkpoint, sql, poems, tmp_path):
    fields = [{"model": "sql"}, {"lora_request": {"lora_name": "p", "lora_path": str(poems)}}, {}, {"model": "other"}]
    lines = [{"custom_id": at, "url": "/v1/completions", "body": BODY | more} for at, more in enumerate(fields)]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    runtime = local_runtime(checkpoint(), lora_config={"lora_dir": [sql]})
    assert await run_batch(runtime, ChatConfig(), tmp_path / "in", tmp_path / "out") == 1
    rows = {row["custom_id"]: row["response"] for row in map(json.loads, (tmp_path / "out").read_text().splitlines())}
    assert len({str(rows[at]["body"]["choices"][0]["logprobs"]) for at in range(3)}) == 3
    assert rows[3]["status_code"] == 404


@pytest.mark.slow
async def test_a_router_serves_the_adapters_that_its_servers_share(checkpoint, sql, poems):
    async with (runtime := local_runtime(checkpoint(), enable_lora=True)).open():
        expected = await complete_each(runtime, [(PROMPT, GREEDY, adapter) for adapter in (sql, poems, None)])
    context, generation = (lender(checkpoint(), lora_config={"lora_dir": [sql, poems]}) for _ in range(2))
    async with routed([context], [generation]) as router:
        generation.input_processor.adapters.unload("sql")
        chosen = [LoRARequest("sql"), LoRARequest("poems"), None]
        results = await complete(router, [(PROMPT, GREEDY)] * 3, adapters=chosen)
        assert [result.outputs for result in results] == expected
        assert generation.system.marks[Mark.PULLED] == 3
        with pytest.raises(RequestError, match="a router has only"):
            await complete_each(router, [(PROMPT, GREEDY, sql)])

    context, generation = (lender(checkpoint(), lora_modules={"sql": folder}) for folder in (sql, poems))
    with pytest.raises(ConfigError, match=r"differs .* in its adapter sql"):
        async with routed([context], [generation]):
            pass


@pytest.mark.soak
def test_llm_takes_an_adapter_for_each_prompt(checkpoint, sql, poems):
    with LLM(checkpoint(), lora_config=LoraConfig(max_loras=1)) as llm:
        requests = [LoRARequest("sql", 1, sql), None, LoRARequest("poems", 2, poems)]
        together = [result.outputs for result in llm.generate([PROMPT] * 3, GREEDY, lora_request=requests)]
        assert together == [llm.generate_async(PROMPT, GREEDY, lora_request=one).result().outputs for one in requests]
        assert len(set(map(repr, together))) == 3
