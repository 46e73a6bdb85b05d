"""The MTP layers of Qwen3.5, Qwen3-Next and Nemotron 3. transformers skips them, so they are built from its parts."""

import copy
import json
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from .quantised import tensors_of

# From the names in a model that has only this layer to the published ones.
QWEN_NAMES = {
    "embedding_norm": "mtp.pre_fc_norm_embedding",
    "state_norm": "mtp.pre_fc_norm_hidden",
    "merge": "mtp.fc",
    "model.layers": "mtp.layers",
    "model.language_model.layers": "mtp.layers",
    "model.norm": "mtp.norm",
    "model.language_model.norm": "mtp.norm",
}
NEMOTRON_NAMES = {
    "embedding_norm": "mtp.layers.0.enorm",
    "state_norm": "mtp.layers.0.hnorm",
    "merge": "mtp.layers.0.eh_proj",
    "backbone.layers": "mtp.layers",
    "backbone.norm_f": "mtp.layers.1.final_layernorm",
}


class MtpLayer(torch.nn.Module):
    def __init__(self, target):
        super().__init__()
        config = copy.deepcopy(target.config.get_text_config())
        self.is_nemotron = config.model_type == "nemotron_h"
        config.layer_types = ["full_attention", "moe"] if self.is_nemotron else ["full_attention"]
        config.num_hidden_layers = len(config.layer_types)
        self.body = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, experts_implementation="eager"
        ).eval()
        norm = self.body.model.norm_f if self.is_nemotron else self.body.model.norm
        self.embedding_norm = copy.deepcopy(norm)
        self.state_norm = copy.deepcopy(norm)
        self.merge = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)

    def add_to(self, folder):
        """Rewrites its target's checkpoint, as one file."""
        with tempfile.TemporaryDirectory() as scratch:
            self.body.save_pretrained(scratch)
            parts = self.state_dict() | tensors_of(Path(scratch))
            names = NEMOTRON_NAMES if self.is_nemotron else QWEN_NAMES
            tensors = tensors_of(folder) | {
                new + name.removeprefix(old): tensor
                for name, tensor in parts.items()
                for old, new in names.items()
                if name.startswith(f"{old}.")
            }
            tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        for file in folder.glob("*.safetensors*"):
            file.unlink()
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        if self.is_nemotron:
            config = json.loads((folder / "config.json").read_text())
            (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))

    @torch.no_grad()
    def draft_logits(self, target, known, drafts):
        """Those from which each draft is chosen. Every token but the first meets the state before it."""
        states = target.model(input_ids=torch.tensor([known[:-1]])).last_hidden_state
        logits = []
        for count in range(len(drafts)):
            embedded = target.get_input_embeddings()(torch.tensor([[*known[1:], *drafts[:count]]]))
            merged = self.merge(torch.cat([self.embedding_norm(embedded), self.state_norm(states)], dim=-1))
            latest = self.body.model(inputs_embeds=merged).last_hidden_state[:, -1:]
            states = torch.cat([states, latest], dim=1)
            logits.append(target.lm_head(latest)[0, 0])
        return torch.stack(logits)
