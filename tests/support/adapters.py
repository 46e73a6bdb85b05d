"""Random LoRA adapters. peft writes them, and is the judge of what they should say."""

import json
import shutil

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from actors_engine import LoRARequest

from .local import complete
from .tiny import SEED

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
TENSORS = "adapter_model.safetensors"


def load_base(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, experts_implementation="eager")


def write_adapter(model, folder, seed=0, strength=0.3, **config):
    """By default it is strong enough that a wrong scale for one matrix changes the logprobs."""
    config = {"r": 4, "lora_alpha": 8, "target_modules": ATTENTION + MLP, "task_type": "CAUSAL_LM"} | config
    tuned = peft.get_peft_model(load_base(model), peft.LoraConfig(**config))
    generator = torch.Generator().manual_seed(1000 * SEED + seed)
    with torch.no_grad():
        for name, factor in tuned.named_parameters():
            if ".lora_" in name:
                factor.normal_(0, (strength / factor.shape[-1]) ** 0.5, generator=generator)
    tuned.save_pretrained(folder, save_embedding_layers=False)
    return folder


def peft_logprobs(model, adapter, tokens):
    """[positions, vocabulary]: row i predicts token i + 1."""
    with torch.no_grad():
        return (
            peft.PeftModel.from_pretrained(load_base(model), adapter)(torch.tensor([tokens])).logits[0].log_softmax(-1)
        )


def edited(adapter, folder, tensors=lambda tensors: tensors, **keys):
    shutil.copytree(adapter, folder)
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | keys))
    save_file(tensors(load_file(adapter / TENSORS)), folder / TENSORS)
    return folder


def by_path(adapter):
    return adapter and LoRARequest(adapter.name, 1, adapter)


async def complete_each(runtime, jobs):
    """Submits (prompt, params, adapter's folder or None) all at once. Returns their outputs."""
    results = await complete(runtime, [job[:2] for job in jobs], adapters=[by_path(job[2]) for job in jobs])
    return [result.outputs for result in results]
