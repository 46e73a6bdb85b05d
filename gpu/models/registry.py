"""Which family serves each `model_type`."""

import importlib
import json
from typing import Any

import msgspec

from ...protocol.model_info import ModelInfo
from ...protocol.vision import Vision
from .spec import ModelSpec
from .vision import VisionSpec

# The file in this folder, and the class in it.
FAMILIES = {
    "llama": "llama.LlamaSpec",
    "mistral": "mistral.MistralSpec",
    "ministral3": "ministral3.Ministral3Spec",
    "mixtral": "mixtral.MixtralSpec",
    "smollm3": "smollm3.SmolLM3Spec",
    "qwen2": "qwen2.Qwen2Spec",
    "qwen3": "qwen3.Qwen3Spec",
    "qwen3_moe": "qwen3_moe.Qwen3MoeSpec",
    "qwen3_vl_text": "qwen3_vl.Qwen3VlSpec",
    "qwen3_vl_moe_text": "qwen3_vl.Qwen3VlMoeSpec",
    "deepseek_v3": "deepseek_v3.DeepseekV3Spec",
    "kimi_k2": "deepseek_v3.DeepseekV3Spec",
    "glm4_moe": "glm4_moe.Glm4MoeSpec",
    "glm4_moe_lite": "glm4_moe_lite.Glm4MoeLiteSpec",
    "minimax_m2": "minimax_m2.MiniMaxM2Spec",
    "gemma3_text": "gemma3.Gemma3Spec",
    "gemma4_text": "gemma4.Gemma4Spec",
    "qwen3_5_text": "qwen3_5.Qwen35Spec",
    "qwen3_5_moe_text": "qwen3_5_moe.Qwen35MoeSpec",
    "qwen3_next": "qwen3_next.Qwen3NextSpec",
    "nemotron_h": "nemotron_h.NemotronHSpec",
    "lfm2": "lfm2.Lfm2Spec",
    "gpt_oss": "gpt_oss.GptOssSpec",
}
# Multimodal checkpoints: the families that their `text_config` may be, the default first.
WRAPPERS = {
    "gemma3": ("gemma3_text",),
    "gemma4": ("gemma4_text",),
    "kimi_k25": ("deepseek_v3", "kimi_k2"),
    "mistral3": ("mistral", "ministral3"),
    "qwen3_5": ("qwen3_5_text",),
    "qwen3_5_moe": ("qwen3_5_moe_text",),
    "qwen3_vl": ("qwen3_vl_text",),
    "qwen3_vl_moe": ("qwen3_vl_moe_text",),
    "idefics3": ("llama",),
    "smolvlm": ("llama",),
}
# Those of them whose images are read too.
IMAGE_ENCODERS = {
    "idefics3": "idefics3.Idefics3VisionSpec",
    "smolvlm": "idefics3.SmolVlmVisionSpec",
    "qwen3_vl": "qwen3_vl.Qwen3VlVisionSpec",
    "qwen3_vl_moe": "qwen3_vl.Qwen3VlVisionSpec",
    "qwen3_5": "qwen3_vl.Qwen35VisionSpec",
    "qwen3_5_moe": "qwen3_vl.Qwen35VisionSpec",
}
# By a GGUF file's general.architecture. Mistral and Mixtral count as "llama" there.
GGUF_FAMILIES = {
    "llama": "llama",
    "smollm3": "smollm3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "deepseek2": "deepseek_v3",
    "gemma3": "gemma3_text",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    "qwen3next": "qwen3_next",
    "nemotron_h": "nemotron_h",
    "nemotron_h_moe": "nemotron_h",
    "lfm2": "lfm2",
    "glm4moe": "glm4_moe",
    "minimax-m2": "minimax_m2",
    "mistral3": "ministral3",
    "gpt-oss": "gpt_oss",
}
GGUF_FAMILIES_WITH_EXPERTS = {"llama": "mixtral"}


def native_types() -> list[str]:
    """Each `model_type` that config.json may have."""
    return [*FAMILIES, *WRAPPERS]


def spec_class(model_type: str) -> type[ModelSpec]:
    found: type[ModelSpec] = _import(FAMILIES[model_type])
    return found


def vision_class(model_type: str) -> type[VisionSpec]:
    found: type[VisionSpec] = _import(IMAGE_ENCODERS[model_type])
    return found


def _import(path: str) -> Any:
    module, name = path.split(".")
    return getattr(importlib.import_module(f".{module}", __package__), name)


def spec_of(model: ModelInfo) -> ModelSpec:
    """From the resolved config, so that the runner need not spend seconds on importing transformers."""
    return msgspec.convert(json.loads(model.resolved_config), spec_class(model.family), str_keys=True)


def vision_spec(vision: Vision) -> VisionSpec:
    return msgspec.json.decode(vision.resolved_config, type=vision_class(vision.family))
