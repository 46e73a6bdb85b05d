"""What sentence-transformers' files say: how to pool, what follows the pooling, and how long a text may be."""

import re
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

from msgspec import Meta, Struct, structs

from ...protocol.errors import ConfigError
from ...protocol.ignored_settings import ignored_keys
from ...protocol.model_info import ModelInfo
from ...protocol.pooling import HeadLayer, Pooling, PoolingMode, Similarity, parse_score_activation, torch_class
from .hub import find_folder
from .json_files import read_json

MODULES_FILE = "modules.json"
MODEL_FILE = "config_sentence_transformers.json"
# Early releases named this file after the architecture.
TRANSFORMER_FILES = tuple(f"sentence_{name}_config.json" for name in ("bert", "roberta", "xlm-roberta"))
LIBRARY = "sentence_transformers."
SUPPORTED_MODULES = re.compile(r"Transformer Pooling( Dense)*( Normalize)?")
OLD_MODE_KEYS = {
    "pooling_mode_cls_token": PoolingMode.CLS,
    "pooling_mode_max_tokens": PoolingMode.MAX,
    "pooling_mode_mean_tokens": PoolingMode.MEAN,
    "pooling_mode_mean_sqrt_len_tokens": PoolingMode.MEAN_SQRT_LEN,
    "pooling_mode_weightedmean_tokens": PoolingMode.WEIGHTED_MEAN,
    "pooling_mode_lasttoken": PoolingMode.LAST_TOKEN,
}
# These keys say where a file comes from, what config.json says too, or how to pad, which nothing here does.
WITHOUT_EFFECT = (
    *("model_type", "embedding_dimension", "word_embedding_dimension", "unpad_inputs"),
    *("transformer_task", "module_input_name", "module_output_name"),
)

Size = Annotated[int, Meta(ge=1)]
Settings = TypeVar("Settings", bound=Struct)


class Module(Struct):
    type: str
    path: Annotated[str, Meta(pattern=r"^(\w[\w .-]*)?$")] = ""  # a folder beside config.json

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2] if self.type.startswith(LIBRARY) else self.type


class ModelSettings(Struct):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    similarity_fn_name: Similarity | None = None
    activation_fn: str | None = None


class TransformerSettings(Struct):
    max_seq_length: Size | None = None
    do_lower_case: bool = False
    modality_config: dict[str, Any] = {}


class PoolingSettings(Struct):
    pooling_mode: PoolingMode | list[PoolingMode] | None = None
    include_prompt: bool = True


class DenseSettings(Struct):
    in_features: Size
    out_features: Size
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


class TokenizerSettings(Struct):
    model_max_length: Annotated[float, Meta(ge=1)] | None = None  # transformers writes 1e30 for no limit


class Described(NamedTuple):
    pooling: Pooling
    longest_input: int
    weight_files: list[str]  # of the Dense modules
    ignored: dict[str, list[str]]  # keys, by file


def describe_pooling(name: str, folder: Path, info: ModelInfo) -> Described:
    """Where a file is missing, the defaults are those of sentence-transformers."""
    assert info.pooling
    find_folder(name, folder.name, [MODULES_FILE, MODEL_FILE, *TRANSFORMER_FILES], [])
    files = _Files(name, folder)
    transformer_file = next((file for file in TRANSFORMER_FILES if (folder / file).exists()), TRANSFORMER_FILES[0])
    transformer = files.read(transformer_file, TransformerSettings)
    if "message" in transformer.modality_config:
        raise files.unsupported(transformer_file, "puts texts into the chat template (modality_config has message)")

    pooling = _with_model_settings(info.pooling, files)
    pooling = structs.replace(pooling, lower_case=transformer.do_lower_case)
    modules = read_json(folder / MODULES_FILE, list[Module]) if (folder / MODULES_FILE).exists() else []
    if modules:
        pooling = _with_modules(pooling, modules, files)
    weight_files = [f"{module.path}/model.safetensors" for module in modules if module.kind == "Dense"]
    longest = transformer.max_seq_length or _tokenizer_limit(folder) or info.max_positions
    return Described(pooling, int(min(longest, info.max_positions)), weight_files, files.ignored)


class _Files:
    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder
        self.ignored: dict[str, list[str]] = {}

    def read(self, file: str, kind: type[Settings], *, required: bool = False) -> Settings:
        path = self.folder / file
        if not required and not path.exists():
            return kind()
        self.ignored[file] = ignored_keys(read_json(path), {*kind.__struct_fields__, *WITHOUT_EFFECT, *OLD_MODE_KEYS})
        settings: Settings = read_json(path, kind)
        return settings

    def unsupported(self, file: str, what: str) -> ConfigError:
        return ConfigError(f"{file} of {self.name} {what}, which is not supported; use another model")


def _tokenizer_limit(folder: Path) -> float | None:
    path = folder / "tokenizer_config.json"
    return read_json(path, TokenizerSettings).model_max_length if path.exists() else None


def _with_model_settings(pooling: Pooling, files: _Files) -> Pooling:
    settings = files.read(MODEL_FILE, ModelSettings)
    prompts = {name: text or "" for name, text in (settings.prompts or {}).items()}
    if settings.default_prompt_name not in (None, *prompts):
        raise ConfigError(f"{MODEL_FILE} of {files.name} has no prompt {settings.default_prompt_name!r}; correct it")
    if settings.activation_fn:
        pooling = structs.replace(pooling, score_activation=parse_score_activation(settings.activation_fn))
    return structs.replace(
        pooling,
        prompts=prompts,
        default_prompt_name=settings.default_prompt_name,
        similarity=settings.similarity_fn_name or pooling.similarity,
    )


def _with_modules(pooling: Pooling, modules: list[Module], files: _Files) -> Pooling:
    kinds = " ".join(module.kind for module in modules)
    if modules[0].path:
        raise files.unsupported(MODULES_FILE, f"has its first module in the folder {modules[0].path}")
    if pooling.labels and kinds == "Transformer":  # a cross-encoder, whose head is in config.json
        return pooling
    if not SUPPORTED_MODULES.fullmatch(kinds):
        raise ConfigError(
            f"{MODULES_FILE} of {files.name} lists {kinds.replace(' ', ', ')}, which is not supported; "
            "use a model with Transformer and Pooling, which Dense and then Normalize may follow"
        )
    configs = [f"{module.path}/config.json" for module in modules[1:] if module.kind != "Normalize"]
    find_folder(files.name, files.folder.name, configs, [])
    mode = _read_mode(configs[0], files, has_prompts=any(pooling.prompts.values()))
    pooling = structs.replace(pooling, mode=mode, head=(), labels=(), pad_token=None)
    for file in configs[1:]:
        pooling = structs.replace(pooling, head=(*pooling.head, _read_dense(file, files, pooling.dimensions)))
    return structs.replace(pooling, normalize=modules[-1].kind == "Normalize")


def _read_mode(file: str, files: _Files, has_prompts: bool) -> PoolingMode:
    settings = files.read(file, PoolingSettings, required=True)
    keys = read_json(files.folder / file)
    modes = settings.pooling_mode or [mode for key, mode in OLD_MODE_KEYS.items() if keys.get(key)] or PoolingMode.MEAN
    if has_prompts and not settings.include_prompt:
        raise files.unsupported(file, "leaves the prompt out of the pooling (include_prompt is false)")
    if isinstance(modes, PoolingMode):
        return modes
    if len(modes) > 1:
        raise files.unsupported(file, f"joins several pooling modes ({', '.join(modes)})")
    return modes[0]


def _read_dense(file: str, files: _Files, inputs: int) -> HeadLayer:
    settings = files.read(file, DenseSettings, required=True)
    activation = torch_class(settings.activation_function)
    if activation not in ("Tanh", "Identity"):
        raise files.unsupported(file, f"has the activation {settings.activation_function}")
    if settings.use_residual:
        raise files.unsupported(file, "has use_residual")
    if settings.in_features != inputs:
        raise ConfigError(f"{file} of {files.name} has {settings.in_features} in_features, not {inputs}; correct it")
    name = f"{Path(file).parent}/linear"
    return HeadLayer(name, inputs, settings.out_features, settings.bias, tanh=activation == "Tanh")
