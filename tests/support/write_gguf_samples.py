"""Writes tests/samples/gguf/ with llama.cpp's own tools. The README there says how to run it."""

import contextlib
import io
import json
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import sentencepiece
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from actors_engine.server.checkpoint.gguf_pre_tokenizers import PRE_TOKENIZERS

from .gguf_models import FOLDER, K_QUANTS, SAMPLES, SENTENCEPIECE, VOCAB, original, original_mtp, sample_file

TEXTS = [
    "",
    " ",
    "Hello world, it's ME: I'LL say we'RE camelCase HTMLParser",
    "  two  spaces   three\tand a tab \n\n \r\n end  ",
    "12 1234567 3.14 x86 a  1 ½",
    "if (a[i]==b){\n    return f(x)/\n}//ok!\n.call",
    "naïve cafe\u0301 Привет 中文abcかな 한글 🙂",
    "<s>a<|im_end|> b<think>c</think>\n</s>",
]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)
# The converter knows a pre-tokenizer by the ids of a published vocabulary, so for these it must be told.
CONVERT = """
import runpy, sys
source, pre_tokenizer = sys.argv.pop(1), sys.argv.pop(1)
sys.path.insert(0, source)
from conversion.base import TextModel
TextModel.get_vocab_base_pre = lambda *_: pre_tokenizer
runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")
"""
GLM_TOKENS = "[gMASK]", "<|user|>", "<|endoftext|>", "<|observation|>"  # the converter insists on them
# Beside Q4_K_M's own Q4_K and Q6_K. We have no kernels for Q3_K.
K_QUANT_TYPES = "attn_q=q5_k", "attn_k=q3_k", "attn_output=iq4_xs", "ffn_down_exps=q4_k"


def save_byte_level_tokenizer(folder, more_tokens=()):
    """It is trained on unsplit texts, so that its merges show where a pre-tokenizer splits."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB - 6,  # which leaves some padding
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<|im_end|>", "<s>", "</s>"],
        max_token_length=4,
        show_progress=False,
    )
    tokenizer.train_from_iterator(TEXTS[:-1], trainer)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.add_special_tokens(list(more_tokens))
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE, **special)
    wrapped.save_pretrained(folder)


def save_sentencepiece_tokenizer(folder):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS[:-2]),
        model_writer=model,
        model_type="bpe",
        vocab_size=VOCAB,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        control_symbols=["<|im_end|>", "<think>", "</think>"],
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    added = {index: {"content": text, "special": False} for index, text in [(4, "<think>"), (5, "</think>")]}
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": TEMPLATE, "added_tokens_decoder": added})
    )


def write_sample(name, source, programs, scratch):
    sample = SAMPLES[name]
    folder = scratch / name
    original(name).save_pretrained(folder)
    if sample.has_mtp:
        original_mtp(name).add_to(folder)
    if sample.tokenizer == SENTENCEPIECE:
        save_sentencepiece_tokenizer(folder)
    else:
        save_byte_level_tokenizer(folder, GLM_TOKENS if sample.tokenizer == "glm4" else ())
    target = FOLDER / f"{name}.gguf"
    converted, kind = (scratch / "wide.gguf", "f32") if name == K_QUANTS else (target, "q8_0")
    options = ["--outfile", converted, "--outtype", kind, *sample.converter_options]
    subprocess.run([sys.executable, "-c", CONVERT, source, sample.tokenizer, folder, *options], check=True)
    if name == K_QUANTS:
        types = [argument for override in K_QUANT_TYPES for argument in ("--tensor-type", override)]
        subprocess.run([programs / "llama-quantize", *types, converted, target, "Q4_K_M"], check=True)


@contextlib.contextmanager
def llama_server(programs, file, *options):
    """Yields a function that gives llama.cpp's ids for a text."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [programs / "llama-server", "-m", file, "--port", str(port), "-c", "256", "-t", "1", "--no-warmup"]
    with subprocess.Popen([*command, *options]) as server, httpx.Client(base_url=f"http://127.0.0.1:{port}") as client:
        try:
            while not _is_ready(client):
                assert server.poll() is None
                time.sleep(0.05)
            yield lambda text: client.post("/tokenize", json={"content": text, "add_special": True}).json()["tokens"]
        finally:
            server.kill()


def _is_ready(client):
    with contextlib.suppress(httpx.TransportError):
        return client.get("/health").is_success


def write_ids(programs):
    runs = {name: (name,) for name in ("mistral", "gemma3")}
    runs |= {name: ("qwen3", "--override-kv", f"tokenizer.ggml.pre=str:{name}") for name in PRE_TOKENIZERS}
    lines = [f'"texts": {json.dumps(TEXTS)}']
    for key, (name, *options) in runs.items():
        with llama_server(programs, sample_file(name), *options) as tokenize:
            lines.append(f'"{key}": {json.dumps(list(map(tokenize, TEXTS)), separators=(",", ":"))}')
    (FOLDER / "llama_cpp_ids.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    source, programs, *names = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        for name in names or SAMPLES:
            write_sample(name, Path(source), Path(programs), Path(scratch))
    write_ids(Path(programs))
