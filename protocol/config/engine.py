"""The engine's options. Names follow TensorRT-LLM's; defaults are ours."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from .options import Count, Options, check_options, doc, dotted
from .speculation import CudaGraphConfig, SpeculativeConfig
from .trtllm import FOREIGN_NAMES, respell

LONGEST_CHUNK = 16384
CPU_TOKENS_PER_STEP = 512
GPU_TOKENS_PER_STEP = 8192
Ranks = Annotated[int, Meta(ge=1, le=256)]
Seconds = Annotated[float, Meta(gt=0, le=10**6)]


class KvCacheConfig(Struct, kw_only=True):
    """The size and shape of the KV cache."""

    free_gpu_memory_fraction: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        doc("The share of the memory left after loading that the cache may grow to. Unset: 0.5; on a GPU 0.9."),
    ] = None
    max_tokens: Annotated[Count | None, doc("An upper limit on the cache, in tokens.")] = None
    tokens_per_block: Annotated[Literal[1, 2, 4, 8, 16, 32, 64, 128, 256], doc("The unit of allocation.")] = 32
    dtype: Annotated[Literal["auto", "fp8"], doc("`auto` is the model's dtype; `fp8` is one byte a value.")] = "auto"
    max_attention_window: Annotated[
        Annotated[list[Count], Meta(min_length=1)] | None,
        doc("How many tokens each layer sees, in place of the model's own windows. The list repeats over the layers."),
    ] = None
    enable_block_reuse: Annotated[bool, doc("Keep what was computed, for prompts that begin the same way.")] = True
    enable_partial_reuse: Annotated[bool, doc("Reuse to the exact token, not only whole blocks.")] = True
    host_cache_size: Annotated[
        Annotated[int, Meta(ge=0)] | None, doc("Bytes of host memory for blocks that the cache evicts.")
    ] = None


class SchedulerConfig(Struct, kw_only=True):
    """How requests share the KV cache."""

    capacity_scheduler_policy: Annotated[
        Literal["MAX_UTILIZATION", "GUARANTEED_NO_EVICT"],
        doc("Start a request once its prompt fits, and preempt if need be; or only once its `max_tokens` fit too."),
    ] = "MAX_UTILIZATION"


class CacheTransceiverConfig(Struct, kw_only=True):
    """How blocks move between context and generation servers."""

    backend: Annotated[
        Literal["DEFAULT", "NIXL", "UCX", "MOONCAKE", "MPI"] | None, doc("Any turns transfers on, and all mean TCP.")
    ] = None
    kv_transfer_timeout_ms: Annotated[Count, doc("How long a lease lasts, and a pull may take.")] = 60000
    host: Annotated[str | None, doc("The address at which peers pull blocks. Unset: the server's, or loopback.")] = None
    port: Annotated[int, Meta(ge=0, le=65535), doc("And the port; 0 takes any free one.")] = 0

    @property
    def address(self) -> str:
        return self.host or "127.0.0.1"


class EngineConfig(Struct, frozen=True, kw_only=True):
    model: Annotated[str, Meta(min_length=1), doc("A name on the Hugging Face hub, or a folder.")]
    revision: Annotated[str | None, doc("The branch, tag or commit of a hub model.")] = None
    trust_remote_code: Annotated[bool, doc("Run a checkpoint's code, unless we have a file for it.")] = False
    tokenizer: Annotated[str | None, doc("A hub name or folder to take the tokenizer from.")] = None
    chat_template: Annotated[str | None, doc("A Jinja chat template, or a file that holds one.")] = None
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        doc("Of the weights and the KV cache. `auto` is the checkpoint's."),
    ] = "auto"
    quantization: Annotated[
        Literal["int8"] | None,
        doc("`int8` quantises matrices as they load. Those that are quantised already stay as they are."),
    ] = None
    load_format: Annotated[
        Literal["auto", "dummy"], doc("`dummy` makes up random weights from `config.json`, for benchmarks.")
    ] = "auto"
    device: Annotated[
        Literal["auto", "cpu", "cuda"], doc("`auto` is the first visible NVIDIA GPU if it can be used, else the CPU.")
    ] = "auto"
    kernels: Annotated[
        Literal["auto", "cpu", "cuda", "reference"],
        doc("`auto` is the device's own. `reference` is plain torch: slow, and outside the same-bits promise."),
    ] = "auto"
    deterministic: Annotated[
        bool, doc("If off, a GPU uses cuBLAS where that is faster, which waives the same-bits promise.")
    ] = True
    allow_failed_kernel_check: Annotated[
        bool, doc("Start with a warning even if the check at a GPU's first start finds a kernel's results wrong.")
    ] = False
    num_threads: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None, doc("Threads for the kernels. Unset: one for each usable core.")
    ] = None

    tensor_parallel_size: Annotated[Ranks, doc("Among how many devices each layer is divided.")] = 1
    pipeline_parallel_size: Annotated[Ranks, doc("Into how many stages the layers are dealt.")] = 1
    moe_expert_parallel_size: Annotated[
        Ranks | None, doc("Into how many sets a layer's devices deal its experts. Unset: 1, or what the next leaves.")
    ] = None
    moe_tensor_parallel_size: Annotated[
        Ranks | None, doc("Among how many each expert is divided. The two multiply to `tensor_parallel_size`.")
    ] = None
    orchestrator_type: Annotated[
        Literal["ray"] | None, doc("`ray` places the runners on a Ray cluster. Unset: on this host.")
    ] = None

    max_batch_size: Annotated[int, Meta(ge=1, le=16384), doc("How many sequences run at once.")] = 256
    max_num_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=2**20)] | None,
        doc("The most tokens that one step computes. Unset: 512; on a GPU 8,192. With chunking, at most 16,384 count."),
    ] = None
    max_seq_len: Annotated[
        Annotated[int, Meta(ge=2)] | None,
        doc("The longest prompt plus output. Unset: the model's context, or as much as the KV cache holds."),
    ] = None
    max_queue_size: Annotated[Count, doc("How many sequences may wait, beyond `max_batch_size`.")] = 4096
    enable_chunked_prefill: Annotated[bool, doc("If off, a prompt must fit `max_num_tokens`.")] = True
    disable_overlap_scheduler: Annotated[bool, doc("Plan a step only once the one before has reported.")] = False
    kv_cache_config: KvCacheConfig = msgspec.field(default_factory=KvCacheConfig)
    scheduler_config: SchedulerConfig = msgspec.field(default_factory=SchedulerConfig)
    speculative_config: SpeculativeConfig = msgspec.field(default_factory=SpeculativeConfig)
    cuda_graph_config: CudaGraphConfig = msgspec.field(default_factory=CudaGraphConfig)
    cache_transceiver_config: CacheTransceiverConfig = msgspec.field(default_factory=CacheTransceiverConfig)
    cluster_secret: Annotated[
        Annotated[str, Meta(min_length=16)] | None,
        doc("By which servers know each other. Unset: `ACTORS_ENGINE_CLUSTER_SECRET`, or on loopback the user's own."),
    ] = None

    guided_decoding_backend: Annotated[
        Literal["llguidance", "xgrammar"], doc("What enforces grammars. `xgrammar` needs the extra of that name.")
    ] = "llguidance"

    stall_timeout: Annotated[Seconds, doc("Seconds without any progress after which the runner is replaced.")] = 30.0
    trace: Annotated[str | None, doc("A file to write every step and change of state to, for Perfetto.")] = None
    enable_iter_perf_stats: Annotated[bool, doc("Keep a record of each step, for `/metrics` and `get_stats`.")] = False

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
    def expert_sets(self) -> int:
        tensor = self.tensor_parallel_size
        return self.moe_expert_parallel_size or max(tensor // (self.moe_tensor_parallel_size or tensor), 1)

    @property
    def max_open_sequences(self) -> int:
        return self.max_batch_size + self.max_queue_size


def parse_options(kind: type[Options], *layers: Mapping[str, Any]) -> Options:
    """Check options from any source. Later layers win, field by field, within sections too."""
    options = [option for layer in layers for option in dotted(layer)]
    if kind is not EngineConfig:
        return check_options(kind, dict(options))
    return check_options(kind, dict(ours for option in options for ours in respell(*option)), FOREIGN_NAMES)
