"""A tiny DeepSeek and three drafters for it, in plain torch, trained for some seconds: random ones are never right.

Their language is a few words in random order. Spelling is certain, and the choice of a word is a near tie, on which
a drafter and its target often differ. Which way a tie falls differs between CPUs, so a test may rely on the spelling
and on nothing else. One that must reach a path takes its prompt or its parameters from `steering.py`.
"""

import json
import random
from itertools import chain

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional
from transformers.models.llama import modeling_llama as llama

from . import tiny

WORDS = ["apple ", "brick ", "cloud ", "dingo ", "fjord ", "glyph ", "hertz ", "mauve "]
SIZE = 44
LAYERS = 2
CAPTURED = [0, 1]
SHAPE = tiny.SHAPE | {"hidden_size": SIZE, "intermediate_size": 50, "max_position_embeddings": 163840}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
EXPERTS = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2, "n_shared_experts": 1}
LLAMA = SHAPE | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 14}

TOKENIZER = tiny.byte_tokenizer()
TOKENIZER.add_tokens(["<think>", "</think>"])
THINK, END_THINK = TOKENIZER.convert_tokens_to_ids(["<think>", "</think>"])


def words(count, seed=0):
    return "".join(random.Random(seed).choices(WORDS, k=count))


def surroundings(rotary, x):
    length = x.shape[1]
    mask = torch.full([1, 1, length, length], -torch.inf).triu(1)
    return {"attention_mask": mask, "position_embeddings": rotary(x, torch.arange(length)[None])}


class WithMtpLayer(nn.Module):
    """transformers' model, whose one layer too many serves as the MTP layer."""

    def __init__(self, model_type, fields):
        super().__init__()
        fields = SHAPE | fields | {"num_hidden_layers": LAYERS + 1}
        config = transformers.AutoConfig.for_model(model_type, **fields, initializer_range=0.1)
        options = {"attn_implementation": "eager", "experts_implementation": "eager"}
        self.whole = transformers.AutoModelForCausalLM.from_config(config, **options)
        self.extra = nn.ModuleDict({name: nn.RMSNorm(SIZE, config.rms_norm_eps) for name in ("enorm", "hnorm")})
        self.extra["shared_head"] = nn.ModuleDict({"norm": nn.RMSNorm(SIZE, config.rms_norm_eps)})
        self.extra["eh_proj"] = nn.Linear(2 * SIZE, SIZE, bias=False)

    def outputs(self, tokens):
        """Of each of the target's layers."""
        model = self.whole.model
        states = [model.embed_tokens(tokens)]
        for layer in model.layers[:LAYERS]:
            states.append(layer(states[-1], **surroundings(model.rotary_emb, states[0])))
        return states[1:]

    def inherit(self, outputs):
        return self.whole.model.norm(outputs[-1])

    def draft(self, embedded, states):
        """Row i has token i + 1 and state i. Returns the next states, and the logits of token i + 2."""
        model = self.whole.model
        extra = self.extra
        x = extra["eh_proj"](torch.cat([extra["enorm"](embedded), extra["hnorm"](states)], dim=-1))
        states = extra["shared_head"]["norm"](model.layers[LAYERS](x, **surroundings(model.rotary_emb, x)))
        return states, self.whole.lm_head(states)

    def save(self, folder):
        self.whole.save_pretrained(folder)
        extra = {f"model.layers.{LAYERS}.{name}": tensor for name, tensor in self.extra.state_dict().items()}
        stored = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        save_file(stored | extra, folder / "model.safetensors")
        config = json.loads((folder / "config.json").read_text())
        config.pop("mlp_layer_types", None)
        config |= {"num_hidden_layers": LAYERS, "num_nextn_predict_layers": 1}
        (folder / "config.json").write_text(json.dumps(config))
        TOKENIZER.save_pretrained(folder)


class Eagle3(nn.Module):
    """`fields` go into its config.json. With `embeds` it has embeddings of its own."""

    def __init__(self, captured=CAPTURED, embeds=False, all_tokens=False, **fields):
        super().__init__()
        self.config = config = transformers.LlamaConfig(**LLAMA | fields, attn_implementation="eager")
        self.captured = captured
        self.fields = fields
        size = config.hidden_size

        def norm(width=size):
            return nn.RMSNorm(width, config.rms_norm_eps)

        spoken = sorted({*TOKENIZER.encode("".join(WORDS)), THINK, END_THINK})
        known = torch.arange(config.vocab_size) if all_tokens else torch.tensor(spoken)
        self.register_buffer("d2t", known - torch.arange(len(known)))
        self.rotary = llama.LlamaRotaryEmbedding(config)
        self.fc = nn.Linear(len(captured) * SIZE, size, bias=False)
        self.midlayer = layer = llama.LlamaDecoderLayer(config, 0)
        for name in ("q_proj", "k_proj", "v_proj"):
            setattr(layer.self_attn, name, nn.Linear(2 * size, getattr(layer.self_attn, name).out_features, bias=False))
        layer.hidden_norm = norm()
        self.norm = norm()
        self.lm_head = nn.Linear(size, len(known), bias=False)
        self.input_norm = norm(len(captured) * SIZE) if fields.get("norm_before_fc") else nn.Identity()
        self.fc_norm = nn.ModuleList(norm(SIZE) if fields.get("fc_norm") else nn.Identity() for _ in captured)
        if embeds:
            self.embed_tokens = nn.Embedding(config.vocab_size, size)

    def inherit(self, outputs):
        parts = self.input_norm(torch.cat([outputs[layer] for layer in self.captured], dim=-1)).split(SIZE, dim=-1)
        return self.fc(torch.cat([norm(part) for norm, part in zip(self.fc_norm, parts, strict=True)], dim=-1))

    def draft(self, embedded, states):
        layer = self.midlayer
        normed = layer.hidden_norm(states)
        both = torch.cat([layer.input_layernorm(embedded), normed], dim=-1)
        residual = normed if self.fields.get("norm_before_residual") else states
        states = residual + layer.self_attn(both, **surroundings(self.rotary, states))[0]
        states = states + layer.mlp(layer.post_attention_layernorm(states))
        logits = torch.full([*states.shape[:2], max(tiny.VOCAB, self.config.vocab_size)], -1e30)
        logits[..., self.d2t + torch.arange(len(self.d2t))] = self.lm_head(self.norm(states))
        return self.norm(states) if self.fields.get("norm_output") else states, logits[..., : tiny.VOCAB]

    def save(self, folder):
        folder.mkdir()
        fields = {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": len(self.d2t)}
        (folder / "config.json").write_text(json.dumps(self.config.to_dict() | fields))
        save_file(self.state_dict(), folder / "model.safetensors")


class Family:
    name = "deepseek"
    is_recurrent = False
    lacks = frozenset()  # of the features in `features.py`

    def __init__(self, root):
        torch.manual_seed(tiny.SEED)
        self.target = self.make_target()
        eagle = Eagle3()
        drafters = {"MTP": self.target, "Eagle3": eagle}
        self.plain = {kind: drafter for kind, drafter in drafters.items() if kind not in self.lacks}
        self.small = self.make_draft_model()
        self._train(self.small)
        self.folder = root / self.name
        self.target.save(self.folder)
        eagle.save(root / "eagle")
        self.small.save_pretrained(root / "small")
        self._options = {
            "Eagle3": {"speculative_model": str(root / "eagle"), "eagle3_layers_to_capture": CAPTURED},
            "DraftTarget": {"speculative_model": str(root / "small")},
        }

    def make_target(self):
        return WithMtpLayer("deepseek_v3", tiny.DEEPSEEK | HEADS | EXPERTS)

    def make_draft_model(self):
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA))

    def options(self, kind, drafts=3, **more):
        return {"decoding_type": kind, "max_draft_len": drafts} | self._options.get(kind, {}) | more

    @torch.no_grad()
    def draft_logits(self, drafter, tokens, drafts):
        """For each of these drafts after these tokens, computed from nothing."""
        embed = getattr(drafter, "embed_tokens", self.target.whole.model.embed_tokens)
        states = drafter.inherit(self.target.outputs(torch.tensor([tokens[:-1]])))
        rows = []
        for count in range(len(drafts)):
            made, logits = drafter.draft(embed(torch.tensor([[*tokens[1:], *drafts[:count]]])), states)
            states = torch.cat([states, made[:, -1:]], dim=1)
            rows.append(logits[0, -1])
        return torch.stack(rows)

    def next_logits(self, texts):
        """The target's, after each of a batch of texts."""
        return self.target.whole.lm_head(self.target.inherit(self.target.outputs(texts))[:, -1])

    def first_draft_logits(self, kind, texts):
        """After each of a batch of texts."""
        if kind == "DraftTarget":
            return self.small(texts, logits_to_keep=1).logits[:, -1]
        drafter = self.plain[kind]
        states = drafter.inherit(self.target.outputs(texts[:, :-1]))
        _, logits = drafter.draft(self.target.whole.model.embed_tokens(texts[:, 1:]), states)
        return logits[:, -1]

    def _train(self, small, steps=110):
        def surprise(logits, tokens):
            return functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())

        torch.set_num_threads(1)
        rng = random.Random(tiny.SEED)
        whole = self.target.whole
        spelled = [TOKENIZER.encode(word) for word in (*WORDS, *WORDS, "<think></think>")]
        models = nn.ModuleList([self.target, *self.plain.values(), small])
        optimiser = torch.optim.Adam(models.parameters(), 0.01, fused=True)
        for step in range(steps):
            optimiser.param_groups[0]["lr"] = 0.015 * (1 - step / steps)
            texts = ([*chain(*rng.choices(spelled, k=20))][rng.randrange(6) :] for _ in range(8))
            tokens = torch.tensor([text[:30] for text in texts])
            outputs = self.target.outputs(tokens)
            embedded = whole.model.embed_tokens(tokens)
            loss = surprise(whole.lm_head(self.target.inherit(outputs))[:, :-1], tokens[:, 1:])
            loss += surprise(small(tokens).logits[:, :-1], tokens[:, 1:])
            for drafter in self.plain.values():
                states = drafter.inherit(outputs)[:, :-1]
                for depth in (1, 2):  # the second time from its own states
                    states, logits = drafter.draft(embedded[:, depth:-1], states[:, :-1])
                    loss += surprise(logits, tokens[:, depth + 1 :])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
