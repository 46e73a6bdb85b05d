"""Models that read images agree with transformers, and give the same bits however a prompt is computed."""

import json
import shutil
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from actors_engine import SamplingParams
from actors_engine.gpu.step import images as step_images
from support import images, oracle
from support.images import picture, placeholder, with_images
from support.kernels import INTERPRETED
from support.local import PLAINEST, generate

SCORED = SamplingParams(max_tokens=6, logprobs=3, prompt_logprobs=3, ignore_eos=True)
SAMPLED = SamplingParams(max_tokens=8, logprobs=1, temperature=1.0, seed=1, ignore_eos=True)
WIDE, NARROW, OTHER_WIDE = picture(90, 50, 1), picture(5, 31, 2), picture(90, 50, 3)
ONE_OF_EACH = ["idefics3", "qwen3_vl", "qwen3_5"]
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

pytestmark = pytest.mark.usefixtures("no_image_worker")


def question(family, text, *pictures):
    return with_images(text.format(placeholder(family)), *pictures), SAMPLED


def worst_error(folder, family, pictures, **options):
    text = f"Is {placeholder(family)} like {placeholder(family) * (len(pictures) - 1)}, or not?"
    run = generate(folder, [(with_images(text, *pictures), SCORED)], **{"dtype": "float32"} | options)
    tokens, reported = oracle.scored_positions(run.results[0])
    return oracle.errors(reported, images.logprobs(folder, images.model_inputs(folder, text, pictures), tokens)).max()


@pytest.fixture
def encoded():
    """The digest of each tile that an encoder has run on, but for the one that warms it up."""
    digests = []
    encode = step_images.EncoderCache._encode

    def spy(cache, tile):
        digests.extend([tile.digest] * (len(tile) > 1))
        return encode(cache, tile)

    with mock.patch.object(step_images.EncoderCache, "_encode", spy):
        yield digests


@pytest.mark.parametrize("family", images.MODELS)
def test_a_prompt_with_images_agrees_with_transformers(vision_model, family):
    assert worst_error(vision_model(family), family, [WIDE, NARROW, WIDE], max_num_tokens=23) < 1e-4


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 0.05)])
@pytest.mark.parametrize("kernels", [pytest.param("cuda", marks=[pytest.mark.soak] * INTERPRETED)])
def test_so_it_does_on_the_triton_kernels(vision_model, family, dtype, tolerance, kernels):
    assert worst_error(vision_model(family), family, [NARROW], kernels=kernels, dtype=dtype) < tolerance


def test_experts_are_read_either_way_round(vision_model, tmp_path):
    folder = shutil.copytree(vision_model("qwen3_vl_moe"), tmp_path / "turned")
    tensors = load_file(folder / "model.safetensors")
    experts = {name: tensor.mT.contiguous() for name, tensor in tensors.items() if ".experts." in name}
    save_file({name: tensor.clone() for name, tensor in (tensors | experts).items()}, folder / "model.safetensors")
    jobs = [("Some text", SAMPLED)]
    assert experts and generate(folder, jobs).outputs == generate(vision_model("qwen3_vl_moe"), jobs).outputs


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_chunks_batches_and_padding_change_no_bit(vision_model, family, encoded):
    jobs = [
        question(family, "Look: {0} What is it?", WIDE),
        question(family, "Look: {0} What is it?", OTHER_WIDE),
        ("Look: only text.", SAMPLED),
        question(family, "Look: {0} Where is it?", WIDE),
        question(family, "{0}{0}", NARROW, WIDE),
    ]
    plain = generate(vision_model(family), jobs, **PLAINEST)
    assert plain.results[0].prompt_token_ids == plain.results[1].prompt_token_ids
    assert plain.outputs[0] != plain.outputs[1]
    tiles = list(encoded)
    assert len(tiles) == len(set(tiles)), "a tile was encoded twice"

    padded = {"batch_sizes": [8], "enable_padding": True}
    busy = generate(vision_model(family), jobs, max_num_tokens=7, cuda_graph_config=padded)
    assert busy.outputs == plain.outputs
    assert sorted(encoded) == sorted(2 * tiles)
    assert any(done.bucket > len(done.deltas) > 0 for done in busy.reports)


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_a_hit_reaches_past_the_same_image_and_stops_at_another(vision_model, family):
    texts = ["Look: {0} What is it?", "Look: {0} And why?", "Look: {0} What is it?"]
    jobs = [question(family, *job) for job in zip(texts, [WIDE, WIDE, OTHER_WIDE], strict=True)]
    run = generate(vision_model(family), jobs, in_turn=True)
    spans = run.steps[0].joins[0].prompt.images
    assert run.results[1].cached_tokens >= spans[-1].end
    assert run.outputs == generate(vision_model(family), jobs, **PLAINEST).outputs
    assert run.results[2].cached_tokens <= spans[0].start


def test_an_image_is_encoded_once_for_each_salt(vision_model, encoded):
    prompt, params = question("qwen3_vl", "{0}", WIDE)
    jobs = [(prompt | {"cache_salt": salt}, params) for salt in ("one", "other", "one")]
    generate(vision_model("qwen3_vl"), jobs, **PLAINEST)
    assert len(encoded) == 2


def test_the_cache_of_the_encoder_is_bounded(vision_model, encoded, monkeypatch):
    jobs = [question("qwen3_vl", "{0}", each) for each in (WIDE, OTHER_WIDE, WIDE)]
    options = PLAINEST | {"max_num_tokens": 16}
    roomy = generate(vision_model("qwen3_vl"), jobs, **options)
    assert len(encoded) == 2
    monkeypatch.setattr(step_images, "CACHED_BYTES", 1)
    assert generate(vision_model("qwen3_vl"), jobs, **options).outputs == roomy.outputs
    assert len(encoded) == 2 + 3, "each image is encoded once, though it takes several chunks"


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_text_has_the_bits_of_the_text_model_alone_and_runs_nothing_for_images(vision_model, family):
    jobs = [("Only text.", SCORED)]
    alone = generate(vision_model(family), jobs, language_model_only=True)
    assert alone.runtime.runner.executor._images is None
    view = step_images.StepImages.view
    with mock.patch.object(step_images.StepImages, "view", autospec=True, side_effect=view) as views:
        assert generate(vision_model(family), jobs).outputs == alone.outputs
    assert views.call_count == 1  # while warming up


@pytest.mark.slow
@pytest.mark.parametrize(
    "ranks",
    [
        pytest.param({"pp_size": 3}, id="deepstack in three stages"),
        pytest.param({"tp_size": 2, "enable_attention_dp": True}, id="attention DP"),
    ],
)
def test_ranks_that_round_as_one_device_give_its_bits(vision_model, ranks):
    jobs = [question("qwen3_vl", "{0} and {0}?", WIDE, NARROW), question("qwen3_vl", "{0}", OTHER_WIDE)]
    folder = vision_model("qwen3_vl")
    assert generate(folder, jobs, max_num_tokens=32, **ranks).outputs == generate(folder, jobs, **PLAINEST).outputs


@pytest.mark.slow
def test_tensor_and_expert_parallelism_agree_with_transformers(vision_model):
    assert worst_error(vision_model("qwen3_vl_moe"), "qwen3_vl_moe", [WIDE], tp_size=2, ep_size=2) < 1e-4


@pytest.mark.slow
def test_the_encoder_is_not_rounded_with_the_text_model(vision_model):
    def features(**options):
        run = generate(vision_model("qwen3_vl"), [question("qwen3_vl", "{0}", NARROW)], **options)
        return run.runtime.runner.executor._images._cache.features(run.steps[0].joins[0].prompt.images[0].tile, "")

    assert (features(quantization="int8") == features()).all()


def test_the_settings_of_the_processor_are_read_as_transformers_5_saves_them(vision_model, tmp_path):
    folder = shutil.copytree(vision_model("qwen3_vl"), tmp_path / "new")
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    (folder / "preprocessor_config.json").unlink()
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    jobs = [question("qwen3_vl", "{0}", WIDE)]
    assert generate(folder, jobs).outputs == generate(vision_model("qwen3_vl"), jobs).outputs


@pytest.mark.real_model
@pytest.mark.soak
def test_smolvlm_agrees_with_transformers():
    photo = picture(1200, 500)
    image_processor = transformers.Idefics3ImageProcessorPil.from_pretrained(SMOL_VLM)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL_VLM)
    processor = transformers.Idefics3Processor(image_processor, tokenizer, image_seq_len=64)
    text = "<|im_start|>User:<image>What is in this image?<end_of_utterance>\nAssistant:"
    run = generate(SMOL_VLM, [(with_images(text, photo), SCORED)], dtype="float32")
    tokens, reported = oracle.scored_positions(run.results[0])
    torch.set_num_threads(2)
    expected = images.logprobs(SMOL_VLM, dict(processor(text=text, images=[photo], return_tensors="pt")), tokens)
    error = oracle.errors(reported, expected).max()
    print(f"{len(tokens)} tokens; the logprobs differ by at most {error:.1e}")
    assert error < 1e-3
