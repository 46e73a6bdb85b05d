"""Configs that the config reader has resolved, kept on disk. It takes seconds to start, which a later start saves."""

import contextlib
import hashlib
import importlib.metadata
import tempfile
from pathlib import Path

import msgspec
from msgspec import structs

from ...actors.workers.config_reader import run_config_reader
from ...protocol.home import cache_home
from ...protocol.messages.config_reader import ReadConfig
from ...protocol.model_info import ModelInfo

PACKAGE = Path(__file__).parents[2]
READER_SOURCES = (
    "gpu/models/**/*.py",
    "gpu/layers/*.py",
    "gpu/weights/gguf_*.py",
    "gpu/kernels/options.py",
    "protocol/*.py",
)
REMOTE_CODE = "*.py", "*.json"  # a checkpoint's code may read any small file beside it


def resolve_config(request: ReadConfig) -> ModelInfo:
    """A refusal is not kept. Neither is anything else, if the folder cannot be written."""
    path = cache_home() / "configs" / f"{_key(request)}.json"
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=ModelInfo)
    model = run_config_reader(request)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            temporary = Path(folder, path.name)
            temporary.write_bytes(msgspec.json.encode(model))
            temporary.replace(path)  # so that nobody reads a part of it
    return model


def _key(request: ReadConfig) -> str:
    """A digest of all that the answer depends on. A model's name and place are not part of that."""
    files = [path for pattern in READER_SOURCES for path in sorted(PACKAGE.glob(pattern))]
    if request.trust_remote_code:
        files += [path for pattern in REMOTE_CODE for path in sorted(Path(request.target.folder).glob(pattern))]
    anonymous = structs.replace(
        request,
        target=structs.replace(request.target, model="", folder=""),
        drafter=request.drafter and structs.replace(request.drafter, model="", folder=""),
    )
    digest = hashlib.sha256(msgspec.json.encode([anonymous, importlib.metadata.version("transformers")]))
    for path in files:
        with contextlib.suppress(OSError):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:32]
