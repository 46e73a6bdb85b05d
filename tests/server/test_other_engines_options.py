"""Command lines, files and arguments that were written for vLLM or TensorRT-LLM."""

import shlex
from unittest import mock

import click
import pytest

import actors_engine as api
from actors_engine import ConfigError
from actors_engine.protocol.config import trtllm, vllm
from actors_engine.protocol.config.engine import EngineConfig, parse_options
from actors_engine.protocol.config.options import flatten
from actors_engine.protocol.config.server import ServerConfig
from actors_engine.server.cli import main
from actors_engine.server.python.chat import split_chat_options


def serve(line):
    """The options with which this command line would start the engine and the server."""
    with mock.patch.object(main, "_serve") as start, mock.patch.object(main, "ServerLog"):
        main.commands(["serve", *shlex.split(line)], standalone_mode=False)
    runtime, options, _ = start.call_args.args
    return runtime.config, options


def config(**options):
    return parse_options(EngineConfig, {"model": "m"}, options)


NGRAM = "--decoding_type NGram --max_draft_len 4"


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--max-model-len 4096", "--max_seq_len 4096"),
        ("--max-model-len 32k", "--max_seq_len 32000"),
        ("--max-model-len=32K", "--max_seq_len 32768"),
        ("--max-model-len 16.1k", "--max_seq_len 16100"),
        ("--gpu-memory-utilization 0.8", "--free_gpu_memory_fraction 0.8"),
        ("--max-num-seqs 7", "--max_batch_size 7"),
        ("--max-num-batched-tokens 2K", "--max_num_tokens 2048"),
        ("--no-enable-prefix-caching", "--enable_block_reuse false"),
        ("--no-enable-chunked-prefill", "--enable_chunked_prefill false"),
        ("--enforce-eager", "--cuda_graph_enabled false"),
        ("--no-async-scheduling", "--disable_overlap_scheduler"),
        ("--enable-auto-tool-choice --tool-call-parser llama3_json", "--tool_parser llama3_json"),
        ("--reasoning-parser deepseek_r1", "--reasoning_parser deepseek_r1"),
        ("--trust-request-chat-template", "--allow_request_chat_template"),
        ("--kv-cache-dtype fp8_e4m3 --block-size 16", "--kv_cache_dtype fp8 --tokens_per_block 16"),
        ("-tp 2 -pp=3 -q int8", "--tp_size 2 --pp_size 3 --quantization int8"),
        ("-tp 4 -ep", "--tp_size 4 --moe_tensor_parallel_size 1"),
        ("--task embed --distributed-executor-backend ray", "--runner pooling --orchestrator_type ray"),
        ("""--speculative-config '{"method": "ngram", "num_speculative_tokens": 4}'""", NGRAM),
        ("--speculative-config.method ngram --speculative-config.num-speculative-tokens=4", NGRAM),
        ("""-sc '{"method":"qwen3_next_mtp","model":"m"}'""", "--decoding_type MTP"),
        ("""-sc '{"model": "small"}'""", "--decoding_type DraftTarget --speculative_model small"),
        ("""-sc '{"model": "head", "method": "eagle3"}'""", "--decoding_type Eagle3 --speculative_model head"),
        ("--structured-outputs-config.backend xgrammar", "--guided_decoding_backend xgrammar"),
        ("""--override-generation-config '{"top_p": 0.5}'""", "--default_top_p 0.5"),
        ("""--lora-modules a=b '{"name": "c", "path": "d"}'""", "--lora_modules a=b --lora_modules c=d"),
        ("""--default-chat-template-kwargs '{"enable_thinking": false}'""", "--default_thinking false"),
        ("--default-chat-template-kwargs.reasoning_effort low", "--default_reasoning_effort low"),
        ("""--kv_cache_config '{"max_tokens": 64}'""", "--kv_cache_max_tokens 64"),
        ("--served-model-name -tp", "--served_model_name=-tp"),
    ],
)
def test_a_flag_of_vllm_means_one_of_ours(theirs, ours, caplog):
    assert serve(f"m {theirs}") == serve(f"m {ours}") != serve("m")
    assert not caplog.messages


@pytest.mark.parametrize(
    "flags",
    [
        "--enable-prefix-caching --no-enforce-eager --enable-auto-tool-choice",
        "--max-model-len -1",
        "--max-model-len auto --generation-config vllm --load-format safetensors --cpu-offload-gb 0",
        "--distributed-executor-backend mp --guided-decoding-backend auto --generation_config trtllm",
    ],
)
def test_a_flag_may_ask_for_what_happens_anyway(flags, caplog):
    assert serve(f"m {flags}") == serve("m")
    assert not caplog.messages


def test_a_flag_without_meaning_gets_one_line(caplog):
    flags = """--disable-log-requests --swap-space 4 -O3 -cc '{"level": 3}' -q awq --no-enable-auto-tool-choice"""
    assert serve(f"m {flags}") == serve("m")
    assert sorted(message.split()[1] for message in caplog.messages) == [
        *("compilation_config", "disable_log_requests", "enable_auto_tool_choice"),
        *("optimization_level", "quantization", "swap_space"),
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hf-token hf_secret", "^option hf_token is not supported; instead, set the environment variable HF_TOKEN$"),
        ("--structured-outputs-config.disable_any_whitespace", "disable_any_whitespace is not supported"),
        ("""--default-chat-template-kwargs '{"mood": 1}'""", "default_chat_template_kwargs.mood is not supported"),
        ("--max-model-len 32q", "max_seq_len: must be an integer"),
        ("--enforce-eager=perhaps", "enforce_eager: must be true or false"),
        ("--kv-cache-dtype fp8_e5m2", "must be one of auto, fp8"),
        ("""-sc '{"method": "medusa"}'""", "decoding_type: must be one of"),
        ("-sc '{'", "speculative_config: must be a section"),
    ],
)
def test_what_we_lack_is_refused_by_name(flags, message):
    with pytest.raises(ConfigError, match=message):
        serve(f"m {flags}")


def test_the_model_may_be_in_a_flag_or_in_a_file_with_vllms_keys(tmp_path):
    file = tmp_path / "config.yaml"
    file.write_text(
        "model: m\nmax-model-len: 8K\nno-enable-prefix-caching: true\ntool-call-parser: hermes\nport: 1\n"
        """speculative-config: '{"method": "ngram", "num_speculative_tokens": 4}'\n"""
    )
    ours = f"m --max_seq_len 8192 --enable_block_reuse no --tool_parser hermes --port 2 {NGRAM}"
    assert serve(f"--config {file} --port 2") == serve(f"--model {ours}") == serve(ours)
    with pytest.raises(click.UsageError, match="Missing argument 'MODEL'"):
        serve("--port 2")
    with pytest.raises(click.UsageError, match="--model is n, but the command names m"):
        serve("m --model n")


def test_a_model_is_served_under_the_first_of_its_names(caplog):
    assert serve("m --served-model-name a b --port 1") == serve("--served_model_name a m --port 1")
    assert caplog.messages == ["the name b is ignored: a model is served under one name"]


def test_a_server_that_has_lost_its_key_says_so(monkeypatch, caplog):
    monkeypatch.setenv("VLLM_API_KEY", "a key")
    serve("m --api-key another")
    assert not caplog.messages
    serve("m")
    assert "this server asks for no key" in caplog.text


def test_the_arguments_of_vllms_llm():
    theirs = {"max_model_len": 64, "gpu_memory_utilization": 0.4, "max_num_seqs": 2, "max_num_batched_tokens": 32}
    theirs |= {"enable_prefix_caching": False, "enforce_eager": True, "seed": 3, "kv_cache_dtype": "fp8_e4m3"}
    theirs |= {"enable_auto_tool_choice": True, "tool_call_parser": "hermes", "block_size": None, "hf_overrides": {}}
    cache = {"free_gpu_memory_fraction": 0.4, "enable_block_reuse": False, "dtype": "fp8"}
    for_chat, for_engine = split_chat_options(theirs)
    assert for_chat.tool_parser == "hermes"
    assert config(**for_engine) == config(
        max_seq_len=64, max_batch_size=2, max_num_tokens=32, kv_cache_config=cache, cuda_graph_config=None, seed=3
    )


IDLE = {*trtllm.FOREIGN_NAMES, *vllm.FOREIGN_NAMES} - {*trtllm.WORKING_NAMES, *vllm.WORKING_NAMES}
IDLE -= {*flatten(ServerConfig)}


def test_a_suggestion_is_never_an_option_that_is_ignored_or_refused():
    for name in IDLE - {name for name in IDLE if "." in name}:
        with pytest.raises(ConfigError, match="unknown option") as refusal:
            config(**{name[1:]: 1})
        assert str(refusal.value).rpartition(" ")[2].removesuffix("?") not in IDLE
    for name in ("max_input_len", "quant_config", "swap_space"):
        with pytest.raises(click.NoSuchOption) as refusal:
            serve(f"m --{name}x 1")
        assert not {flag[2:] for flag in refusal.value.possibilities or ()} & IDLE
    with pytest.raises(click.NoSuchOption) as refusal:
        serve("m --max-modl-len 1")
    assert refusal.value.possibilities[0] == "--max_model_len"


def test_no_name_has_two_meanings():
    ours = {*flatten(EngineConfig), *flatten(ServerConfig)}
    assert len(set(vllm.FOREIGN_NAMES)) == len(vllm.FOREIGN_NAMES)
    assert not {*vllm.FOREIGN_NAMES} & {*ours, *trtllm.FOREIGN_NAMES}
    assert {*vllm.RENAMED.values(), *vllm.RENAMED_FOR_CHAT.values(), *vllm.OPPOSITES.values()} <= ours


def test_the_classes_and_values_in_tensorrt_llms_examples():
    assert config() == config(
        torch_compile_config=api.TorchCompileConfig(enable_fullgraph=True),
        moe_config=api.MoeConfig(backend="CUTLASS"),
        attention_dp_config=api.AttentionDpConfig(enable_balance=False),
        build_config=api.BuildConfig(),
        moe_cluster_parallel_size=-1,
        moe_expert_parallel_size=-1,
    )
    build = api.BuildConfig(max_seq_len=64)
    build.max_batch_size = 2
    build.plugin_config.use_paged_context_fmha = True
    assert config(build_config=build) == config(max_seq_len=64, max_batch_size=2)
    with pytest.raises(ConfigError, match=r"build_config\.weight_streaming is True, which is not supported"):
        config(build_config=api.BuildConfig(weight_streaming=True))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (api.NGramDecodingConfig(prompt_lookup_num_tokens=3), {"decoding_type": "NGram", "max_draft_len": 3}),
        (api.AutoDecodingConfig(), {"decoding_type": "NGram"}),
        ({"decoding_type": "AUTO"}, {"decoding_type": "NGram"}),
        (api.MTPDecodingConfig(speculative_model_dir="m", mtp_eagle_one_model=True), {"decoding_type": "MTP"}),
        (api.EagleDecodingConfig(eagle_choices=None, use_dynamic_tree=False), {"decoding_type": "Eagle3"}),
    ],
)
def test_tensorrt_llms_drafters(theirs, ours):
    assert config(speculative_config=theirs) == config(speculative_config=ours)


def test_the_keys_of_nvidias_recipes_for_one_gpu(tmp_path):
    (tmp_path / "recipe.yaml").write_text(
        "enable_attention_dp: true\ntensor_parallel_size: 1\nenv_overrides: {TRTLLM_ENABLE_PDL: 1}\n"
        "kv_cache_config:\n  mamba_ssm_cache_dtype: bfloat16\n  mamba_state_config: {enable_branch_snapshot: true}\n"
        "nvfp4_gemm_config: {allowed_backends: [marlin]}\ncache_transceiver_config: {transceiver_runtime: PYTHON}\n"
    )
    assert serve(f"m --config {tmp_path / 'recipe.yaml'}") == serve("m --enable_attention_dp")
