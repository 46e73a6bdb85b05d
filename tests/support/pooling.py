"""Tiny pooling models, written by transformers, and what transformers makes of a text with them."""

import json

import torch
import transformers
import trio
from safetensors.torch import save_file
from tokenizers import processors

from actors_engine.server.python.pooling import as_inputs, outputs_of, pooling_requests, run_job

from . import tiny
from .local import local_runtime

FIRST, SEPARATOR, PAD = tiny.END, tiny.OTHER_END, 1  # the last is the character "
ENCODER = {"max_position_embeddings": 300, "pad_token_id": PAD, "intermediate_size": 108}
TEXTS = ["A cat sat.", "x", 'She said "yes" twice.', "Ünïcödé " * 5, "long and longer, " * 16]


def tokenizer_with_pairs():
    tokenizer = tiny.byte_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|end|> $A <|stop|>",
        pair="<|end|> $A <|stop|> $B:1 <|stop|>:1",
        special_tokens=[("<|end|>", FIRST), ("<|stop|>", SEPARATOR)],
    )
    return tokenizer


def save_model(folder, family="bert", kind="AutoModel", **fields):
    """Returns transformers' model."""
    torch.manual_seed(tiny.SEED)
    fields = tiny.SHAPE | (ENCODER if "bert" in family else {}) | fields
    if "bert" in family:
        del fields["num_key_value_heads"]
    config = transformers.AutoConfig.for_model(family, **fields)
    model = getattr(transformers, kind).from_config(config).eval()
    tiny.randomise_weights(model, family)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("LayerNorm.weight"):
                parameter += 1
    model.save_pretrained(folder)
    tokenizer_with_pairs().save_pretrained(folder)
    return model


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def save_modules(folder, pooling, dense=(), normalize=False):
    """As sentence-transformers lays them out. `dense` are torch's linear layers, each with a tanh after it."""
    kinds = ["Transformer", "Pooling", *["Dense"] * len(dense), *["Normalize"] * normalize]
    modules = [
        {"idx": at, "path": f"{at}_{kind}" if at else "", "type": f"sentence_transformers.models.{kind}"}
        for at, kind in enumerate(kinds)
    ]
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_Pooling/config.json", pooling)
    for at, layer in enumerate(dense, 2):
        sizes = {"in_features": layer.in_features, "out_features": layer.out_features, "bias": layer.bias is not None}
        write_json(folder / f"{at}_Dense/config.json", sizes | {"activation_function": "torch.nn.modules.Tanh"})
        tensors = {f"linear.{name}": tensor for name, tensor in layer.state_dict().items()}
        save_file(tensors, folder / f"{at}_Dense/model.safetensors")


@torch.no_grad()
def forward(model, *texts, **options):
    """Of one text, or one pair."""
    has_types = getattr(model.config, "type_vocab_size", 0) > 1
    inputs = tokenizer_with_pairs()(*texts, return_tensors="pt", return_token_type_ids=has_types, **options)
    return model(**inputs)[0][0]


async def pool(runtime, method, *inputs, **options):
    """As a tensor with a row for each result."""
    names = ["text_1", "text_2"] if method == "score" else ["inputs"]
    job = getattr(pooling_requests(runtime, None, options), method)(*map(as_inputs, inputs), *names)
    return torch.tensor([output.outputs.data for output in outputs_of(job, await run_job(runtime, job))])


def pool_once(folder, method, *inputs, params=(), **options):
    """Starts an engine for this. Returns the results, and the runtime."""

    async def main():
        runtime = local_runtime(folder, **options)
        async with runtime.open():
            return await pool(runtime, method, *inputs, **dict(params)), runtime

    return trio.run(main)
