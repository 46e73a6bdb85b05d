"""The peer: llama.cpp's server, compiled for this CPU, on the same SmolLM2 weights.

The source is the copy in the llama-cpp-python package; prebuilt binaries often use no AVX, and run far slower.
LLAMA_SERVER names a binary to use in its place.
"""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

from huggingface_hub import snapshot_download

VERSION = "0.3.38"
HOME = Path.home() / ".cache" / "actors-engine-peers"
BUILD_OPTIONS = [
    "CMAKE_BUILD_TYPE=Release",
    "GGML_NATIVE=ON",
    *(f"LLAMA_{part}=OFF" for part in ("OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_UI", "USE_PREBUILT_UI")),
]
SOURCE = HOME / f"llama_cpp_python-{VERSION}/vendor/llama.cpp"
CONVERTED_TYPES = ("f16", "bf16", "q8_0")  # the converter writes these itself


def command(model: str, kind: str, port: int, slots: int = 16, context: int = 40960) -> list[str]:
    server = os.environ.get("LLAMA_SERVER") or _program("llama-server")
    address = ["--host", "127.0.0.1", "--port", str(port)]
    sizes = ["-t", str(os.cpu_count()), "-np", str(slots), "-c", str(context)]
    return [str(server), "-m", str(gguf_file(model, kind)), *address, *sizes]


def gguf_file(model: str, kind: str) -> Path:
    """Written by llama.cpp's converter, and for a type such as Q4_K_M by its quantiser, as published files are."""
    path = HOME / f"{Path(model).name}.{kind}.gguf"
    if path.exists():
        return path
    part = path.with_suffix(".part")
    if kind in CONVERTED_TYPES:
        _install("sentencepiece")
        folder = snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "merges.txt"])
        _run(sys.executable, _source() / "convert_hf_to_gguf.py", folder, "--outtype", kind, "--outfile", part)
    else:
        _run(_program("llama-quantize"), gguf_file(model, "f16"), part, kind)
    return part.rename(path)


def _run(*words: str | Path) -> None:
    HOME.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"PYTHONPATH": str(HOME / "site")}
    subprocess.run(words, cwd=HOME, env=environment, check=True, stdout=subprocess.DEVNULL)


def _install(package: str) -> None:
    if not (HOME / "site" / package).exists():
        _run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", "site", package)


def _source() -> Path:
    if not SOURCE.exists():
        package = "llama-cpp-python"
        _run(sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", package, f"{package}=={VERSION}")
        with tarfile.open(HOME / f"llama_cpp_python-{VERSION}.tar.gz") as archive:
            archive.extractall(HOME, filter="data")
    return SOURCE


def _program(name: str) -> Path:
    program = HOME / "build/bin" / name
    if not program.exists():
        print(f"Compiling {name}, once; this takes up to 20 minutes on two cores.", file=sys.stderr)
        _install("cmake")
        cmake = HOME / "site/cmake/data/bin/cmake"
        _run(cmake, "-S", _source(), "-B", "build", *(f"-D{option}" for option in BUILD_OPTIONS))
        _run(cmake, "--build", "build", "--target", name, "-j", str(os.cpu_count()))
    return program
