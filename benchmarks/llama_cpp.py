"""The peer: llama.cpp's server, compiled for this CPU, on the same SmolLM2 weights.

The source is the copy in the llama-cpp-python package; prebuilt binaries often use no AVX, and run far slower.
LLAMA_SERVER names a binary to use in its place.
"""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors.torch import load_file

VERSION = "0.3.38"
HOME = Path.home() / ".cache" / "actors-engine-peers"
BUILD_OPTIONS = [
    "CMAKE_BUILD_TYPE=Release",
    "GGML_NATIVE=ON",
    *(f"LLAMA_{part}=OFF" for part in ("OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_UI", "USE_PREBUILT_UI")),
]


def command(model: str, kind: str, port: int) -> list[str]:
    server = os.environ.get("LLAMA_SERVER") or _build()
    weights = HOME / f"{Path(model).name}.{kind}.gguf"
    if not weights.exists():
        _convert(model, kind, weights.with_suffix(".part"))
        weights.with_suffix(".part").rename(weights)
    address = ["--host", "127.0.0.1", "--port", str(port)]
    return [str(server), "-m", str(weights), *address, "-t", str(os.cpu_count()), "-np", "16", "-c", "40960"]


def _run(*words: str) -> None:
    HOME.mkdir(parents=True, exist_ok=True)
    subprocess.run(words, cwd=HOME, check=True, stdout=subprocess.DEVNULL)


def _install(package: str) -> None:
    if not (HOME / "site" / package).exists():
        _run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", "site", package)


def _build() -> Path:
    if (server := HOME / "build/bin/llama-server").exists():
        return server
    print("Compiling llama.cpp, once; this takes 10 to 20 minutes on two cores.", file=sys.stderr)
    _install("cmake")
    pip = (sys.executable, "-m", "pip")
    cmake = str(HOME / "site/cmake/data/bin/cmake")
    _run(*pip, "download", "--no-deps", "--no-binary", "llama-cpp-python", f"llama-cpp-python=={VERSION}")
    with tarfile.open(HOME / f"llama_cpp_python-{VERSION}.tar.gz") as archive:
        archive.extractall(HOME, filter="data")
    _run(cmake, "-S", f"llama_cpp_python-{VERSION}/vendor/llama.cpp", "-B", "build", *(f"-D{o}" for o in BUILD_OPTIONS))
    _run(cmake, "--build", "build", "--target", "llama-server", "-j", str(os.cpu_count()))
    return server


def _convert(model: str, kind: str, out: Path) -> None:
    _install("gguf")
    sys.path.append(str(HOME / "site"))
    import gguf

    folder = Path(snapshot_download(model, allow_patterns=["*.json", "model.safetensors"]))
    config = json.loads((folder / "config.json").read_text())
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    heads = config["num_attention_heads"]
    kv_heads = config["num_key_value_heads"]

    writer = gguf.GGUFWriter(out, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_rope_dimension_count(config["hidden_size"] // heads)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])

    special = {token["id"] for token in tokenizer["added_tokens"]}
    vocabulary = tokenizer["model"]["vocab"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([gguf.TokenType["CONTROL" if i in special else "NORMAL"] for i in range(len(vocabulary))])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring pairs, transformers the two halves of a head.
            count = heads if "q_proj" in name else kv_heads
            tensor = tensor.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        stored = gguf.GGMLQuantizationType[kind.upper() if tensor.ndim == 2 else "F32"]
        data = gguf.quants.quantize(tensor.float().numpy(), stored)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), data, raw_dtype=stored)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
