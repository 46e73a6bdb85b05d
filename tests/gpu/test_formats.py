"""AWQ, GPTQ, compressed-tensors and MXFP4, on checkpoints that the formats' own tools wrote."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from actors_engine import ConfigError, SamplingParams
from actors_engine.gpu.blueprint import Blueprint
from actors_engine.gpu.kernels.weighing import Weighing
from actors_engine.gpu.parallel.peers import Peers
from actors_engine.gpu.weights import files
from actors_engine.gpu.weights.files import list_tensors
from actors_engine.gpu.weights.quantised import Quantised, unpack
from actors_engine.gpu.weights.stored import Stored
from actors_engine.gpu.weights.tensors import Weights
from actors_engine.protocol.config.engine import EngineConfig
from actors_engine.server.checkpoint.reading import read_checkpoint
from support import oracle, tiny
from support.hub import local_hub
from support.local import PLAINEST, generate, random_prompt
from support.quantised import digest, rewritten, tensors_of

SAMPLES = Path(__file__).parents[1] / "samples/quantised"
NAMES = sorted(path.parent.name for path in SAMPLES.glob("*/digests.json"))
DOWN = "model.layers.0.mlp.down_proj"
SHAPES = {"q_proj": (64, 64), "k_proj": (32, 64), "v_proj": (32, 64), "o_proj": (64, 64), "down_proj": (64, 128)}
SCORED = [(random_prompt(40), SamplingParams(max_tokens=4, logprobs=3, prompt_logprobs=3))]


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def copy_of(name, folder, tensors={}, **declared):  # noqa: B006
    """With a tokenizer, and with changes to its tensors, of which None removes one, and to its quantization_config."""
    config = config_of(SAMPLES / name)
    config["quantization_config"] |= declared
    kept = {key: tensor for key, tensor in (tensors_of(SAMPLES / name) | tensors).items() if tensor is not None}
    copy = rewritten(SAMPLES / name, folder / name, kept, config)
    tiny.byte_tokenizer().save_pretrained(copy)
    return copy


def opened(folder):
    info, _ = read_checkpoint(EngineConfig(model=str(folder)))
    return Weights(list_tensors(info.weight_files), torch.float32, lambda *_: None, declared=info.quantization)


def matrices_of(folder):
    """Each quantised matrix, by name."""
    weights = opened(folder)

    def shape(name):
        return (64, 64) if ".experts." in name else SHAPES.get(name.split(".")[-2], (128, 64))

    return {name: weights.matrix(name, *shape(name)) for name in json.loads((folder / "digests.json").read_text())}


def assert_as_its_tool_unpacks(folder):
    expected = json.loads((folder / "digests.json").read_text())
    found = {}
    for name, matrix in matrices_of(folder).items():
        dtype = getattr(torch, expected[name].split()[0])
        found[name] = digest(unpack(matrix.read()).to(dtype))
    assert found == expected != {}


def weighed(folder, **options):
    config = EngineConfig(model=str(folder), **options)
    return Blueprint(read_checkpoint(config)[0], config, Weighing(torch.bfloat16), Peers(), print).weigh()


def with_declaration(folder, declared):
    (folder / "config.json").write_text(json.dumps(config_of(SAMPLES / "w8a8") | {"quantization_config": declared}))
    return EngineConfig(model=str(folder), load_format="dummy")


@pytest.mark.parametrize("name", NAMES)
def test_the_weights_are_those_that_the_tool_unpacks(name):
    assert_as_its_tool_unpacks(SAMPLES / name)


@pytest.mark.parametrize("name", NAMES)
def test_any_part_of_a_matrix_can_be_read_by_itself(name):
    matrix = next(matrix for key, matrix in matrices_of(SAMPLES / name).items() if "down_proj" in key)
    whole = unpack(matrix.read())
    for rows in (slice(None), slice(13, 42), slice(63, 64), torch.tensor([50, 3, 2, 17])):
        for columns in (slice(None), slice(32, 64), slice(16, 48), slice(7, 21), slice(10, 12)):
            part = matrix[rows, columns].read()
            assert torch.equal(unpack(part), whole[rows, columns])
            assert isinstance(part, Quantised) or columns.start % 16


@pytest.mark.parametrize("name", NAMES)
def test_every_tensor_and_key_is_read_but_those_of_the_activations(name, caplog):
    weighed(SAMPLES / name)
    expected = {
        "w8a8": ["input_activations in its quantisation"],
        "fp8": ["input_activations in its quantisation"],
        "nvfp4": ["input_activations in its quantisation", "mlp.down_proj.input_global_scale"],
    }.get(name, [])
    assert len(caplog.messages) == len(expected)
    assert all(words in message for words, message in zip(expected, caplog.messages, strict=True))


def largest_error(model, unpacked):
    tokens, reported = oracle.scored_positions(generate(model, SCORED, dtype="float32").results[0])
    return oracle.errors(reported, oracle.logprobs(unpacked, tokens)).max()


def unpacked_twin(model, folder, matrices):
    modules = tuple(name.removesuffix("weight") for name in matrices)
    plain = {name: tensor for name, tensor in tensors_of(model).items() if not name.startswith(modules)}
    biases = {name: tensor for name, tensor in tensors_of(model).items() if name.endswith(".bias")}
    config = {key: value for key, value in config_of(model).items() if key != "quantization_config"}
    return rewritten(model, folder / "unpacked", plain | biases | matrices, config)


@pytest.mark.parametrize(
    "name", [name if name == "awq-experts" else pytest.param(name, marks=pytest.mark.slow) for name in NAMES]
)
def test_a_model_agrees_with_transformers_on_the_unpacked_weights(name, tmp_path):
    model = copy_of(name, tmp_path)
    matrices = {key: unpack(matrix.read()) for key, matrix in matrices_of(model).items()}
    assert largest_error(model, unpacked_twin(model, tmp_path, matrices)) < 1e-3


def test_mxfp4_experts_in_blocks_are_those_that_transformers_unpacks(tmp_path):
    torch.manual_seed(tiny.SEED)
    blocks = torch.randint(256, (3, 10, 4, 16), dtype=torch.uint8)
    scales = torch.randint(110, 135, (3, 10, 4), dtype=torch.uint8)
    config = config_of(SAMPLES / "mxfp4") | {"quantization_config": {"quant_method": "mxfp4"}}
    weights = opened(rewritten(SAMPLES / "mxfp4", tmp_path / "model", {"a_blocks": blocks, "a_scales": scales}, config))
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).transpose(1, 2)
    assert "a" in weights
    for expert in range(3):
        matrix = weights.stack("a", 3, 10, 128)(expert)
        assert torch.equal(unpack(matrix.read()), expected[expert])
        assert torch.equal(unpack(matrix[2:7, 48:96].read()), expected[expert, 2:7, 48:96])


@pytest.mark.slow
def test_the_same_bits_in_a_chunked_crowd_with_a_drafter_and_two_ranks(tmp_path):
    model = copy_of("awq-experts", tmp_path)
    drafter = {"decoding_type": "DraftTarget", "speculative_model": str(copy_of("gptq-v1", tmp_path))}
    jobs = [
        (random_prompt(30)[:length], SamplingParams(max_tokens=10, logprobs=2, temperature=length % 2, seed=length))
        for length in (30, 1, 17, 22)
    ]
    run = generate(model, jobs, tp_size=2, max_num_tokens=19, speculative_config=drafter | {"max_draft_len": 2})
    assert sum(delta.drafted for delta in run.deltas)
    assert run.outputs == generate(model, jobs, tp_size=2, **PLAINEST).outputs


@pytest.mark.parametrize("name", ["awq-experts", "gptq-8-bits", "w4a16", "w8a16-asymmetric", "nvfp4", "mxfp4"])
def test_made_up_weights_take_as_much_room_as_real_ones(name):
    assert weighed(SAMPLES / name, load_format="dummy") == weighed(SAMPLES / name)


def test_a_header_is_not_parsed_again_for_each_tensor(monkeypatch):
    openings = []
    monkeypatch.setattr(files, "safe_open", lambda *words, **more: openings.append(words) or safe_open(*words, **more))
    assert_as_its_tool_unpacks(SAMPLES / "awq-experts")
    assert len(openings) == 1


# Other spellings.


def test_quantize_config_json_is_fetched_and_can_name_the_weights(tmp_path, monkeypatch):
    model = copy_of("gptq-v2-mixed", tmp_path)
    config = config_of(model)
    declared = config.pop("quantization_config") | {"model_file_base_name": "gptq_model-4bit-32g"}
    del declared["quant_method"]
    (model / "config.json").write_text(json.dumps(config))
    (model / "quantize_config.json").write_text(json.dumps(declared))
    (model / "model.safetensors").rename(model / "gptq_model-4bit-32g.safetensors")
    assert_as_its_tool_unpacks(model)
    with local_hub(monkeypatch, tmp_path / "cache") as hub:
        assert weighed(hub.publish(model)) == weighed(SAMPLES / "gptq-v2-mixed")


def test_quantize_config_json_has_what_config_json_leaves_out(tmp_path):
    model = copy_of("gptq-v2-mixed", tmp_path)
    declared = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    (model / "config.json").write_text(json.dumps(config_of(model) | {"quantization_config": declared}))
    assert_as_its_tool_unpacks(model)


def test_quantize_config_json_means_nothing_beside_plain_weights(checkpoint, tmp_path):
    model = shutil.copytree(checkpoint(), tmp_path / "model")
    (model / "quantize_config.json").write_text(json.dumps({"bits": 3, "desc_act": True}))
    assert weighed(model) == weighed(checkpoint())


def test_the_first_compressed_tensors_checkpoints_are_read(tmp_path):
    """They have a `compression_config`, a byte for each zero point, and a `weight_g_idx` that is not set."""
    words = tensors_of(SAMPLES / "w4a16-asymmetric")[f"{DOWN}.weight_zero_point"]
    signed = torch.stack([words >> 4 * row & 15 for row in range(8)], 1).flatten(0, 1) - 8
    tensors = {f"{DOWN}.weight_zero_point": signed.to(torch.int8), f"{DOWN}.weight_g_idx": torch.full([128], -1)}
    model = copy_of("w4a16-asymmetric", tmp_path, tensors)
    (model / "config.json").write_text(
        json.dumps(config_of(model)).replace("quantization_config", "compression_config")
    )
    assert_as_its_tool_unpacks(model)


def test_int8_can_have_one_scale_for_all(tmp_path):
    model = copy_of("w8a8", tmp_path, {f"{DOWN}.weight_scale": torch.tensor([0.25])})
    part = matrices_of(model)[f"{DOWN}.weight"][5:9].read()
    assert torch.equal(unpack(part), tensors_of(model)[f"{DOWN}.weight"][5:9] * 0.25)


def test_a_quantised_output_layer_is_found_though_the_config_ties_it(tmp_path):
    head = {"lm_head.weight_packed": torch.zeros(264, 8, dtype=torch.int32), "lm_head.weight_scale": torch.ones(264, 1)}
    assert weighed(copy_of("w4a16", tmp_path, head)) == weighed(SAMPLES / "w4a16") + 264 * (32 + 4)


# What is refused.

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}


def compressed(**weights):
    numbers = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128} | weights
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": numbers}}}


@pytest.mark.parametrize(
    ("declared", "how"),
    [
        (GPTQ | {"desc_act": True}, "by GPTQ with desc_act"),
        (GPTQ | {"bits": 3}, "by GPTQ to 3 bits"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 2}}}, "by GPTQ to 2 bits"),
        (GPTQ | {"dynamic": {".*down_proj": {"desc_act": True}}}, "by GPTQ with desc_act"),
        (GPTQ | {"group_size": 96}, "by GPTQ with group_size 96"),
        (GPTQ | {"group_size": 2**70}, f"by GPTQ with group_size {2**70}"),
        (GPTQ | {"group_size": 0}, "by GPTQ with group_size 0"),
        (GPTQ | {"checkpoint_format": "marlin"}, "by GPTQ in the format marlin"),
        (GPTQ | {"is_marlin_format": True}, "by GPTQ in the format marlin"),
        (GPTQ | {"checkpoint_format": "gptq", "format": "gptq_v2"}, "by GPTQ in the format gptq and gptq_v2"),
        (GPTQ | {"pack_dtype": "int16"}, "by GPTQ with pack_dtype int16"),
        (GPTQ | {"rotation": "hadamard"}, "by GPTQ with rotation"),
        (GPTQ | {"adapter": {"rank": 32}}, "by GPTQ with adapter"),
        (GPTQ | {"data_type": "mx_fp"}, "by GPTQ with data_type mx_fp"),
        (GPTQ | {"bits": "four"}, "in a way that cannot be read .*bits"),
        (AWQ | {"version": "GEMV"}, "by AWQ in the format gemv"),
        (AWQ | {"version": "marlin"}, "by AWQ in the format marlin"),
        (AWQ | {"backend": "llm-awq"}, "by AWQ in the format llm-awq"),
        (AWQ | {"bits": 8}, "by AWQ to 8 bits"),
        (compressed(actorder="group"), "by compressed-tensors with actorder: group"),
        (compressed(actorder=True), "by compressed-tensors with actorder: True"),
        (compressed(num_bits=2), "by compressed-tensors to 2 bits"),
        (compressed(type="float", num_bits=8, group_size=32), "by compressed-tensors to float8 by group of 32"),
        (compressed(type="float", group_size=16), "by compressed-tensors to float4 by group of 16"),
        (compressed() | {"format": "marlin-24"}, "by compressed-tensors in the format marlin-24"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "by compressed-tensors with sparsity"),
        (compressed() | {"moe_sparsity_config": {"method": "novice"}}, "by compressed-tensors with sparsity"),
    ],
)
def test_a_layout_that_would_be_computed_wrongly_is_refused_by_name(tmp_path, declared, how):
    with pytest.raises(ConfigError, match=f"is quantised {how}"):
        read_checkpoint(with_declaration(tmp_path, declared))


@pytest.mark.parametrize(
    "declared",
    [
        GPTQ | {"desc_act": True, "static_groups": True},
        GPTQ | {"desc_act": True, "meta": {"static_groups": True}},
        GPTQ | {"desc_act": True, "group_size": -1},
        compressed(actorder="weight"),
    ],
)
def test_act_order_is_accepted_where_it_leaves_the_groups_alone(tmp_path, declared):
    assert read_checkpoint(with_declaration(tmp_path, declared))[0].quantization.scheme.bits == 4


def test_unknown_keys_are_named(tmp_path, caplog):
    read_checkpoint(with_declaration(tmp_path, GPTQ | {"act_bits": 8, "dynamic": {".*": {"new": 1}}}))
    read_checkpoint(with_declaration(tmp_path, compressed(new=1) | {"kv_cache_scheme": {"num_bits": 8}}))
    assert [message.partition("ignored: ")[2] for message in caplog.messages] == [
        "act_bits, new in its quantisation",
        "kv_cache_scheme, new in its quantisation",
    ]


SHUFFLED = torch.arange(128, dtype=torch.int32).flip(0) // 32


@pytest.mark.parametrize(
    ("name", "part", "tensor", "complaint"),
    [
        ("gptq-v1", "g_idx", SHUFFLED, "g_idx in model.safetensors puts the columns into other groups"),
        ("w4a16-asymmetric", "weight_g_idx", SHUFFLED, "puts the columns into other groups"),
        ("mxfp4", "weight_g_idx", SHUFFLED, "puts the columns into other groups"),
        ("gptq-v1", "qzeros", None, "qzeros is missing"),
        ("gptq-v1", "qzeros", torch.zeros(4, 7, dtype=torch.int32), r"shape \[4, 7\], but .* implies \[4, 8\]"),
        ("gptq-v1", "qweight", torch.zeros(12, 64, dtype=torch.int32), r"shape \[12, 64\], but .* \[16, 64\]"),
        ("gptq-v1", "qweight", torch.zeros(16, 64), "is F32, but its format needs I32"),
        ("gptq-v1", "scales", torch.ones(2, 64), r"shape \[2, 64\], but .* implies \[4, 64\]"),
        ("w4a16", "weight_shape", torch.tensor([64, 124]), r"is \[64, 124\], but config.json implies \[64, 128\]"),
        ("w4a16", "weight_scale", torch.ones(64, 4), r"shape \[64, 4\], but .* implies \[64, 2\]"),
        ("w4a16", "weight_zero_point", torch.ones(64, 2), "weight_zero_point in model.safetensors is not supported"),
        ("w4a16-asymmetric", "weight_zero_point", None, "weight_zero_point is missing"),
        ("w8a8", "weight_scale", None, "weight_scale is missing"),
        ("nvfp4", "weight_global_scale", None, "weight_global_scale is missing"),
        ("mxfp4", "weight_packed", torch.zeros(64, 32, dtype=torch.uint8), r"implies \[64, 64\]"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_before_any_matrix_is_read(
    tmp_path, monkeypatch, name, part, tensor, complaint
):
    monkeypatch.setattr(Stored, "read", lambda _: pytest.fail("a matrix was read"))
    with pytest.raises(ConfigError, match=complaint):
        weighed(copy_of(name, tmp_path, {f"{DOWN}.{part}": tensor}))


@pytest.mark.parametrize(
    ("name", "part", "tensor"),
    [
        ("gptq-v1", "scales", torch.full([4, 64], torch.nan)),
        ("w4a16", "weight_scale", torch.full([64, 2], torch.inf)),
        ("nvfp4", "weight_global_scale", torch.zeros(1)),
        ("mxfp4", "weight_scale", torch.full([64, 4], 255, dtype=torch.uint8)),
    ],
)
def test_scales_that_are_not_finite_are_refused(tmp_path, name, part, tensor):
    with pytest.raises(ConfigError, match=f"{part} in model.safetensors gives scales that are not finite"):
        matrices_of(copy_of(name, tmp_path, {f"{DOWN}.{part}": tensor}))[f"{DOWN}.weight"].read()


def test_the_wrong_version_of_symmetric_gptq_is_noticed(tmp_path):
    with pytest.raises(ConfigError, match="wrong sym, zero_point or checkpoint_format"):
        assert_as_its_tool_unpacks(copy_of("gptq-symmetric", tmp_path, checkpoint_format="gptq_v2"))


@pytest.mark.parametrize("name", ["awq-experts", "w4a16", "w8a8"])
def test_integers_need_their_config(tmp_path, name):
    config = config_of(SAMPLES / name) | {"quantization_config": None}
    with pytest.raises(ConfigError, match="has no quantization_config that says how"):
        weighed(rewritten(SAMPLES / name, tmp_path / name, tensors_of(SAMPLES / name), config))
