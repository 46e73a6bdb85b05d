"""Tiny models that read images, pictures for them, and what transformers makes of both."""

import contextlib
import copy
import io
import json
import shutil
from functools import partial
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from actors_engine.actors.images.worker import decode
from actors_engine.gpu.models.config.vision import load_processor
from actors_engine.gpu.models.registry import vision_spec

from . import tiny

PLACES = [f"<row_{row}_col_{column}>" for row in range(1, 4) for column in range(1, 4)]
SPECIAL_TOKENS = ["<image>", "<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<fake_token_around_image>"]
SPECIAL_TOKENS += ["<global-img>", "<end_of_utterance>", *PLACES]
IMAGE, IMAGE_PAD = tiny.OTHER_END + 1, tiny.OTHER_END + 2
LAST_TOKEN = tiny.VOCAB - 1
IDEFICS_PLACEHOLDER = "<image>"
QWEN_PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"

SCALING = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25]}
# Two pixels of each tile's side are left over, as in SmolVLM's larger models.
SIGLIP = {"hidden_size": 36, "intermediate_size": 50, "num_hidden_layers": 2, "num_attention_heads": 2}
SIGLIP |= {"image_size": 20, "patch_size": 3}
IDEFICS = {"text_config": tiny.SHAPE | {"intermediate_size": 106}, "vision_config": SIGLIP}
IDEFICS |= {"scale_factor": 2, "image_token_id": IMAGE, "pad_token_id": None}
IDEFICS_PROCESSOR = SCALING | {"size": {"longest_edge": 60}, "max_image_size": {"longest_edge": 20}}

QWEN_VISION = {"depth": 3, "hidden_size": 40, "intermediate_size": 50, "num_heads": 2, "out_hidden_size": 44}
QWEN_VISION |= {"patch_size": 3, "num_position_embeddings": 25}
QWEN_PROCESSOR = SCALING | {"patch_size": 3, "size": {"shortest_edge": 4 * 36, "longest_edge": 60 * 36}}
QWEN_TEXT = tiny.SHAPE | tiny.NARROW | {"head_dim": 24, "num_hidden_layers": 3}
QWEN_TEXT |= tiny.rope("default", mrope_section=[6, 4, 2], mrope_interleaved=True)
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 26, "mlp_only_layers": [1]}
QWEN35_ROPE = tiny.rope("default", partial_rotary_factor=0.5, mrope_section=[3, 2, 1], mrope_interleaved=True)


def qwen(text, **vision):
    return {"text_config": text, "vision_config": QWEN_VISION | vision, "image_token_id": IMAGE_PAD}


MODELS = {
    "idefics3": IDEFICS,
    "smolvlm": IDEFICS,
    "qwen3_vl": qwen(QWEN_TEXT, deepstack_visual_indexes=[0, 1, 2]),
    "qwen3_vl_moe": qwen(QWEN_TEXT | QWEN_EXPERTS, deepstack_visual_indexes=[1]),
    "qwen3_5": qwen(tiny.SHAPE | tiny.QWEN35 | QWEN35_ROPE),
    "qwen3_5_moe": qwen(tiny.SHAPE | tiny.QWEN35_MOE),
}


def is_qwen(family):
    return family.startswith("qwen")


def placeholder(family):
    return QWEN_PLACEHOLDER if is_qwen(family) else IDEFICS_PLACEHOLDER


def tokenizer():
    made = tiny.byte_tokenizer()
    made.add_tokens(SPECIAL_TOKENS, special_tokens=True)
    return made


def image_processor(family):
    if is_qwen(family):
        return transformers.Qwen2VLImageProcessorPil(**copy.deepcopy(QWEN_PROCESSOR))
    kind = transformers.SmolVLMImageProcessorPil if family == "smolvlm" else transformers.Idefics3ImageProcessorPil
    return kind(**IDEFICS_PROCESSOR)


def save(family, folder):
    torch.manual_seed(tiny.SEED)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(MODELS[family]))
    model = transformers.AutoModelForImageTextToText.from_config(config)
    tiny.randomise(model, family)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim > 3:  # a convolution
                parameter.normal_(0, parameter[0].numel() ** -0.5)
            elif "visual" in name and "norm" in name and name.endswith("weight"):
                parameter.normal_(1, 0.2)
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    image_processor(family).save_pretrained(folder)
    return folder


def picture(width, height, seed=0):
    """Blotches of colour, which survive resizing."""
    blotches = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)
    return Image.fromarray(blotches).resize((width, height), Image.Resampling.BICUBIC)


def as_file(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def with_images(text, *images):
    return {"prompt": text, "multi_modal_data": {"image": list(images)}}


def model_inputs(folder, text, pictures):
    """transformers' whole processor for Qwen needs torchvision, so its one replacement is made here."""
    family = json.loads((folder / "config.json").read_text())["model_type"]
    if not is_qwen(family):
        processor = transformers.Idefics3Processor(image_processor(family), tokenizer(), image_seq_len=9)
        return dict(processor(text=text, images=pictures, return_tensors="pt"))
    inputs = dict(image_processor(family)(pictures, return_tensors="pt"))
    first, *rest = text.split("<|image_pad|>")
    counts = (inputs["image_grid_thw"].prod(-1) // 4).tolist()
    expanded = first + "".join("<|image_pad|>" * count + after for count, after in zip(counts, rest, strict=True))
    return inputs | {"input_ids": tokenizer()(expanded, return_tensors="pt")["input_ids"]}


def logprobs(folder, inputs, tokens):
    """As `oracle.logprobs`. `tokens` goes on from the prompt in `inputs`."""
    options = {"dtype": torch.float32, "experts_implementation": "eager"}
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, **options)
    prompt = inputs["input_ids"][0].tolist()
    assert tokens[: len(prompt)] == prompt
    ids = torch.tensor([tokens])
    inputs = inputs | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if "image_grid_thw" in inputs:
        inputs["mm_token_type_ids"] = (ids == IMAGE_PAD).int()
    with torch.no_grad():
        return model(**inputs).logits[0].log_softmax(-1)


class LocalDecoder(contextlib.AbstractContextManager):
    """In the test's own process, since a worker takes seconds to start."""

    def __init__(self, vision):
        self.cut = partial(vision_spec(vision).cut, load_processor(vision))
        self.files = []

    def decode(self, file, _check_cancelled=None):
        self.files.append(file)
        return decode(file, self.cut, 0)

    def __exit__(self, *_):
        pass


def decode_in_this_process():
    return mock.patch("actors_engine.server.engine.images.ImageDecoder", LocalDecoder)


def with_an_encoder(family):
    """A trained Qwen3.5 family, whose model is wrapped with a random encoder. `LAST_TOKEN` stands for an image."""
    wrapped = copy.copy(family)
    wrapped.folder = folder = shutil.copytree(family.folder, family.folder.parent / "images" / family.folder.name)
    text = json.loads((folder / "config.json").read_text())
    text["rope_parameters"] |= {"mrope_section": [1, 1, 0], "mrope_interleaved": True}
    config = qwen(text) | {"model_type": "qwen3_5_moe", "image_token_id": LAST_TOKEN}
    (folder / "config.json").write_text(json.dumps(config))
    torch.manual_seed(tiny.SEED)
    encoder = transformers.AutoModel.from_config(transformers.Qwen3_5MoeVisionConfig(**QWEN_VISION))
    tiny.randomise_weights(encoder, "encoder")
    tensors = load_file(folder / "model.safetensors") | encoder.state_dict(prefix="model.visual.")
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    image_processor("qwen3_5_moe").save_pretrained(folder)
    return wrapped
