"""The engine's options. Names follow TensorRT-LLM's; defaults are ours."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from ..sampling import DEFAULT_MAX_BEAM_WIDTH, DEFAULT_MAX_LOGPROBS, MAX_BEAM_WIDTH, MAX_TOP_LOGPROBS
from . import trtllm, vllm
from .images import ImageProcessorOptions, MediaLimits
from .lora import LoraOptions, respell_modules
from .options import Count, Options, check_options, doc, dotted
from .sampling_defaults import SamplingDefaults
from .speculation import CudaGraphOptions, SpeculativeConfig

LONGEST_CHUNK = 16384
CPU_TOKENS_PER_STEP = 512
GPU_TOKENS_PER_STEP = 8192
Ranks = Annotated[int, Meta(ge=1, le=256)]
Seconds = Annotated[float, Meta(gt=0, le=10**6)]


class KvCacheOptions(Struct, kw_only=True):
    """The size and shape of the KV cache."""

    free_gpu_memory_fraction: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        doc(
            "The fraction of the memory left after loading the model that the KV cache may use. If unset, it is "
            "0.9 on a GPU and 0.5 on a CPU."
        ),
    ] = None
    max_tokens: Annotated[Count | None, doc("An upper limit on the size of the KV cache, in tokens.")] = None
    tokens_per_block: Annotated[
        Literal[1, 2, 4, 8, 16, 32, 64, 128, 256],
        doc("The number of tokens in a block, which is the unit in which the KV cache is allocated."),
    ] = 32
    dtype: Annotated[
        Literal["auto", "fp8"],
        doc("The data type of the KV cache. `auto` uses the model's `dtype`, and `fp8` stores each value in one byte."),
    ] = "auto"
    max_attention_window: Annotated[
        Annotated[list[Count], Meta(min_length=1)] | None,
        doc(
            "The sliding attention window of each layer, in tokens, in place of the model's own windows. A list "
            "with fewer entries than the model has layers is repeated."
        ),
    ] = None
    enable_block_reuse: Annotated[
        bool, doc("Enables prefix caching: a prompt that begins like an earlier one reuses its blocks.")
    ] = True
    enable_partial_reuse: Annotated[
        bool, doc("Lets a prefix cache hit end at any token, and not only at the end of a block.")
    ] = True
    host_cache_size: Annotated[
        Annotated[int, Meta(ge=0)] | None,
        doc(
            "The number of bytes of host memory that keep blocks evicted from the KV cache. If unset, evicted "
            "blocks are discarded."
        ),
    ] = None


class SchedulerOptions(Struct, kw_only=True):
    """How requests share the KV cache."""

    capacity_scheduler_policy: Annotated[
        Literal["MAX_UTILIZATION", "GUARANTEED_NO_EVICT"],
        doc(
            "When a waiting request may start. `MAX_UTILIZATION` starts it once its prompt fits in the KV cache, "
            "and preempts requests if the cache runs out. `GUARANTEED_NO_EVICT` waits until its `max_tokens` fit "
            "too."
        ),
    ] = "MAX_UTILIZATION"


class CacheTransceiverOptions(Struct, kw_only=True):
    """How blocks move between context and generation servers."""

    backend: Annotated[
        Literal["DEFAULT", "NIXL", "UCX", "MOONCAKE", "MPI"] | None,
        doc("Setting any value enables KV transfer between servers. Every backend uses TCP."),
    ] = None
    kv_transfer_timeout_ms: Annotated[
        Count,
        doc(
            "How many milliseconds a context server keeps a prompt's blocks for a generation server, and how long "
            "their transfer may take."
        ),
    ] = 60000
    host: Annotated[
        str | None,
        doc(
            "The address on which other servers fetch KV blocks from this one. If unset, it is the server's "
            "`host`, or loopback in Python."
        ),
    ] = None
    port: Annotated[
        int,
        Meta(ge=0, le=65535),
        doc("The port on which other servers fetch KV blocks from this one. 0 picks any free port."),
    ] = 0

    @property
    def address(self) -> str:
        return self.host or "127.0.0.1"


class EngineConfig(Struct, frozen=True, kw_only=True):
    model: Annotated[
        str, Meta(min_length=1), doc("The model's name on the Hugging Face hub, its folder, or its GGUF file.")
    ]
    revision: Annotated[str | None, doc("The branch, tag or commit to download, for a model on the hub.")] = None
    trust_remote_code: Annotated[
        bool,
        doc(
            "Allows the Python code in a checkpoint to run. It is never run for a model family that the engine "
            "implements itself."
        ),
    ] = False
    tokenizer: Annotated[
        str | None,
        doc("A hub name, a folder or a GGUF file to load the tokenizer from. If unset, the model's own is used."),
    ] = None
    chat_template: Annotated[
        str | None, doc("A Jinja chat template, or a file that holds one, to use in place of the model's own.")
    ] = None
    runner: Annotated[
        Literal["auto", "generate", "pooling"],
        doc(
            "What the model is used for. `generate` makes text, and `pooling` makes embeddings, scores or classes. "
            "`auto` pools if the checkpoint is an encoder, a classifier or a model of sentence-transformers."
        ),
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        doc("The data type of the weights and the KV cache. `auto` uses the checkpoint's."),
    ] = "auto"
    quantization: Annotated[
        Literal["int8", "int4"] | None,
        doc(
            "Set this to `int8` or `int4` to quantise the weight matrices as they load. Matrices that are already "
            "quantised stay as they are."
        ),
    ] = None
    load_format: Annotated[
        Literal["auto", "dummy"],
        doc(
            "Where the weights come from. `auto` reads the checkpoint, and `dummy` makes random weights from "
            "`config.json`, for benchmarks."
        ),
    ] = "auto"
    device: Annotated[
        Literal["auto", "cpu", "cuda"],
        doc(
            "The device that runs the model. `auto` picks the first visible NVIDIA GPU if it can be used, and "
            "otherwise the CPU."
        ),
    ] = "auto"
    kernels: Annotated[
        Literal["auto", "cpu", "cuda", "reference"],
        doc(
            "The set of kernels to use. `auto` picks the one made for the device. `reference` is plain torch, "
            "which is slow and whose results can depend on the batch."
        ),
    ] = "auto"
    deterministic: Annotated[
        bool,
        doc(
            "Keeps results the same, bit for bit, in any batch. If false, a GPU uses cuBLAS where that is faster, "
            "and results can depend on the batch."
        ),
    ] = True
    bf16_dot_products: Annotated[
        bool,
        doc(
            "Uses the CPU's bfloat16 dot product instructions, if it has them. They are faster, but round differently. "
            "If false, every kind of CPU gives the same results, bit for bit."
        ),
    ] = True
    allow_failed_kernel_check: Annotated[
        bool,
        doc(
            "Lets the engine start, with a warning, even if the check at the first start on a GPU finds that a "
            "kernel gives wrong results."
        ),
    ] = False
    num_threads: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        doc("The number of threads that run the CPU kernels. If unset, there is one for each usable core."),
    ] = None

    tensor_parallel_size: Annotated[
        Ranks, doc("The number of devices among which each layer is split (tensor parallelism).")
    ] = 1
    pipeline_parallel_size: Annotated[
        Ranks, doc("The number of pipeline stages into which the model's layers are split (pipeline parallelism).")
    ] = 1
    moe_expert_parallel_size: Annotated[
        Ranks | None,
        doc(
            "The number of sets into which a layer's experts are split, each on devices of its own (expert "
            "parallelism). If unset, it is `tensor_parallel_size` divided by `moe_tensor_parallel_size`, or 1 if "
            "that is unset too."
        ),
    ] = None
    moe_tensor_parallel_size: Annotated[
        Ranks | None,
        doc(
            "The number of devices among which each expert is split. Multiplied by `moe_expert_parallel_size`, it "
            "must equal `tensor_parallel_size`."
        ),
    ] = None
    enable_attention_dp: Annotated[
        bool,
        doc(
            "Gives each of the `tensor_parallel_size` devices its own requests and its own KV cache, and splits only "
            "the experts among them (attention data parallelism). `max_batch_size`, `max_num_tokens` and the size of "
            "the KV cache then apply to each device. With one device it changes nothing."
        ),
    ] = False
    data_parallel_size: Annotated[
        Ranks,
        doc(
            "The number of replicas of the whole engine that `serve` starts behind a router (data parallelism). Each "
            "has devices of its own, or a share of the CPU's cores."
        ),
    ] = 1
    orchestrator_type: Annotated[
        Literal["ray"] | None,
        doc("Set this to `ray` to place the runners on a Ray cluster. If unset, they all run on this host."),
    ] = None

    max_batch_size: Annotated[int, Meta(ge=1, le=16384), doc("The maximum number of sequences that run at once.")] = 256
    max_num_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=2**20)] | None,
        doc(
            "The maximum number of tokens that one step computes. If unset, it is 512 on a CPU and 8,192 on a "
            "GPU. With chunked prefill, a value above 16,384 is lowered to that."
        ),
    ] = None
    max_seq_len: Annotated[
        Annotated[int, Meta(ge=2)] | None,
        doc(
            "The maximum length of a prompt and its output together, in tokens. If unset, it is the model's "
            "context length, or what the KV cache can hold if that is less."
        ),
    ] = None
    max_beam_width: Annotated[
        int, Meta(ge=1, le=MAX_BEAM_WIDTH), doc("The maximum number of beams that one request's search may keep.")
    ] = DEFAULT_MAX_BEAM_WIDTH
    max_queue_size: Annotated[
        Count, doc("The maximum number of sequences that may wait in the queue, in addition to `max_batch_size`.")
    ] = 4096
    enable_chunked_prefill: Annotated[
        bool,
        doc(
            "Splits the prefill of a long prompt over several steps. If false, a prompt may have at most "
            "`max_num_tokens` tokens."
        ),
    ] = True
    disable_overlap_scheduler: Annotated[
        bool, doc("Makes the scheduler wait for each step's results before it plans the next step.")
    ] = False
    kv_cache_config: KvCacheOptions = msgspec.field(default_factory=KvCacheOptions)
    scheduler_config: SchedulerOptions = msgspec.field(default_factory=SchedulerOptions)
    speculative_config: SpeculativeConfig = msgspec.field(default_factory=SpeculativeConfig)
    cuda_graph_config: CudaGraphOptions = msgspec.field(default_factory=CudaGraphOptions)
    cache_transceiver_config: CacheTransceiverOptions = msgspec.field(default_factory=CacheTransceiverOptions)
    cluster_secret: Annotated[
        Annotated[str, Meta(min_length=16)] | None,
        doc(
            "The shared secret with which servers and routers authenticate each other. If unset, it is read from "
            "`ACTORS_ENGINE_CLUSTER_SECRET`; without that, servers on loopback share one that is stored in the "
            "user's cache folder."
        ),
    ] = None

    enable_lora: Annotated[
        bool, doc("Lets each request choose a LoRA adapter. `lora_modules` and `lora_config` imply it.")
    ] = False
    lora_modules: Annotated[
        list[str] | None,
        doc("Adapters to load at the start, each as `name=path`, with a folder or a hub name. It may be repeated."),
    ] = None
    lora_config: LoraOptions = msgspec.field(default_factory=LoraOptions)

    language_model_only: Annotated[
        bool, doc("Serves only the text model of a checkpoint that also reads images, and leaves its encoder unloaded.")
    ] = False
    limit_mm_per_prompt: MediaLimits = msgspec.field(default_factory=MediaLimits)
    mm_processor_kwargs: ImageProcessorOptions = msgspec.field(default_factory=ImageProcessorOptions)

    guided_decoding_backend: Annotated[
        Literal["llguidance", "xgrammar"],
        doc("The library that enforces JSON schemas and grammars. `xgrammar` needs the package's `xgrammar` extra."),
    ] = "llguidance"

    generation_config: Annotated[
        Literal["none", "auto"],
        doc(
            "With `auto`, the sampling parameters that a request leaves unset are taken from the checkpoint's "
            "`generation_config.json`."
        ),
    ] = "none"
    override_generation_config: SamplingDefaults = msgspec.field(default_factory=SamplingDefaults)
    seed: Annotated[
        Annotated[int, Meta(ge=0, le=2**63 - 1)] | None,
        doc(
            "Seeds the series of seeds for the requests that have none. They still differ from each other, but the "
            "same requests in the same order repeat their results. If unset, each start has another series."
        ),
    ] = None

    max_logprobs: Annotated[
        int,
        Meta(ge=1, le=MAX_TOP_LOGPROBS),
        doc("The maximum number of most likely tokens whose logprobs a request may ask for at each position."),
    ] = DEFAULT_MAX_LOGPROBS
    logprobs_mode: Annotated[
        Literal["raw_logprobs", "processed_logprobs"],
        doc(
            "What the logprobs of generated tokens describe: the model's own distribution, or the one that was "
            "sampled from, after penalties, masks, temperature and truncation."
        ),
    ] = "raw_logprobs"
    enable_weight_updates: Annotated[
        bool,
        doc(
            "Allows new weights to be loaded without a restart, and turns on the HTTP routes that update, pause and "
            "put the engine to sleep. Replies then name the version of the weights."
        ),
    ] = False
    weight_copies_dir: Annotated[
        str | None,
        doc(
            "The folder in which the engine keeps its own copy of the latest update. With several hosts, all must "
            "see it under this path. If unset, it is in the user's cache folder."
        ),
    ] = None

    stall_timeout: Annotated[
        Seconds, doc("The number of seconds without progress after which the runner process is replaced.")
    ] = 30.0
    trace: Annotated[
        str | None,
        doc(
            "A file to write a trace to, for viewing in Perfetto. It records every step and every change of a "
            "request's state."
        ),
    ] = None
    enable_iter_perf_stats: Annotated[
        bool, doc("Keeps statistics for each step, which `/metrics` and `get_stats` return.")
    ] = False

    def tokens_per_step(self, on_gpu: bool) -> int:
        """A step's buffers grow with this. Longer chunks are no faster, and a large model has no room for them."""
        tokens = self.max_num_tokens or (GPU_TOKENS_PER_STEP if on_gpu else CPU_TOKENS_PER_STEP)
        return min(tokens, LONGEST_CHUNK) if self.enable_chunked_prefill else tokens

    @property
    def steps_in_flight(self) -> int:
        return self.pipeline_parallel_size + (not self.disable_overlap_scheduler)

    @property
    def ranks(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def attention_ranks(self) -> int:
        """How many ranks of a stage have their own sequences, and so their own scheduler and pool."""
        return self.tensor_parallel_size if self.enable_attention_dp else 1

    @property
    def most_running(self) -> int:
        return self.max_batch_size * self.attention_ranks

    @property
    def expert_sets(self) -> int:
        tensor = self.tensor_parallel_size
        return self.moe_expert_parallel_size or max(tensor // (self.moe_tensor_parallel_size or tensor), 1)

    @property
    def max_open_sequences(self) -> int:
        return self.most_running + self.max_queue_size


def parse_options(kind: type[Options], *layers: Mapping[str, Any], also_suggest: Iterable[str] = ()) -> Options:
    """Check options from any source. Later layers win, field by field, within sections too.

    `also_suggest` names options that the caller reads elsewhere, for the error about a misspelt one.
    """
    layers = tuple(
        {name: respell_modules(value) if name == "lora_modules" else value for name, value in layer.items()}
        for layer in layers
    )
    options = [option for layer in layers for option in dotted(layer)]
    if kind is not EngineConfig:
        return check_options(kind, dict(options), also_suggest)
    without_vllms = [each for option in options for each in vllm.respell(*option)]
    respelled = vllm.implied(dict(options)) | dict(ours for option in without_vllms for ours in trtllm.respell(*option))
    respelled = trtllm.without_repeated_model(respelled)
    if any(value and name.startswith(("lora_modules", "lora_config.")) for name, value in respelled.items()):
        respelled.setdefault("enable_lora", True)
    return check_options(kind, respelled, [*trtllm.WORKING_NAMES, *vllm.WORKING_NAMES, *also_suggest])
