"""`actors-engine check` and its short form: right kernels pass, and each planted fault is found."""

import gc
import json
import subprocess
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from msgspec import structs

from actors_engine import ConfigError
from actors_engine.actors.workers.wire import FrameDecoder, frame
from actors_engine.gpu import loading
from actors_engine.gpu.check import command, first_start, speeds
from actors_engine.gpu.check.effort import Effort
from actors_engine.gpu.check.inputs import Inputs
from actors_engine.gpu.check.shapes import GroupedHeads, LatentHeads, Projection, default_shapes, model_shapes
from actors_engine.gpu.check.suite import list_checks, run_check
from actors_engine.gpu.kernels import load_kernels
from actors_engine.gpu.kernels.cpu.kernels import CpuKernels
from actors_engine.gpu.kernels.options import Activation, Experts, Scoring
from actors_engine.gpu.weights.quantised import FP8_BY_BLOCK, INT8, NVFP4, Quantised, unpack
from actors_engine.protocol import messages as m
from actors_engine.protocol.config.engine import EngineConfig, parse_options
from actors_engine.protocol.parallel import Shard
from actors_engine.server.checkpoint.reading import read_checkpoint, read_config_only
from support import images
from support.local import LocalRunner, load_alone, local_runtime
from support.processes import COMMAND
from support.schemes import SCHEMES

pytestmark = pytest.mark.slow

EFFORT = Effort(batch_sizes=(17, 40), context=300, window=70, neighbours=2)
SHAPES = replace(
    default_shapes(EngineConfig(model="none"), on_gpu=False),
    hidden_size=128,
    vocab_size=1000,
    projections=(
        Projection(300, 256, bias=True),
        Projection(128, 256, add=True, scheme=NVFP4),
        Projection(128, 256, activation=Activation.SILU, scheme=FP8_BY_BLOCK),
    ),
    attention=(GroupedHeads(4, 2, 32), LatentHeads(2, 32, 16, 16)),
    experts=Experts(count=8, chosen=2, size=128, scoring=Scoring.SIGMOID, groups=4, kept_groups=2),
    expert_schemes=(None,),
    fp8_kv_cache=(False,),
    windowed=(True,),
)
CONFIG = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 500,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


@pytest.fixture(autouse=True)
def records(tmp_path, monkeypatch):
    """Where passes are remembered."""
    monkeypatch.setattr(first_start, "gc", SimpleNamespace(collect=lambda: None))  # slow, among all the tests' objects
    monkeypatch.setattr(first_start, "cache_home", lambda: tmp_path / "cache")
    monkeypatch.setattr(first_start, "AT_THE_FIRST_START", EFFORT._replace(context=40))
    return tmp_path / "cache/checks"


@pytest.fixture
def start(tmp_path):
    """start(**options) is the message to a runner, for a model that has nothing but a config."""

    def message(changes=None, **options):
        (tmp_path / "config.json").write_text(json.dumps(CONFIG | (changes or {})))
        config = parse_options(EngineConfig, {"model": str(tmp_path), "load_format": "dummy"}, options)
        return m.Start(1, read_config_only(config), config, None)

    return message


def planted(kernel=None, fault=None):
    """CPU kernels in which `fault(right_kernel, *arguments)` stands for one kernel."""
    ops = CpuKernels(torch.bfloat16, 1)
    if kernel:
        right = getattr(ops, kernel)
        setattr(ops, kernel, lambda *arguments, **options: fault(right, *arguments, **options))
    return ops


def finding(ops, name, shapes=SHAPES, effort=EFFORT):
    checks = list_checks(ops, shapes, effort)
    name = next(full_name for full_name in checks if full_name.startswith(name))
    return run_check(name, checks[name], promised=True)


def drops_the_last_inputs(right, x, *rest, **options):
    x[:, -4:] = 0
    right(x, *rest, **options)


def spoils_one_value_of_a_large_batch(right, x, matrix, out, **options):
    right(x, matrix, out, **options)
    if len(x) > 32:
        out[-1, -1] += 1


def skips_the_last_row(right, x, matrix, out, **options):
    rows = max(len(x) - 1, 1)
    right(x[:rows], matrix, out[:rows], **options)


def misplaces_scales(right, count, weight, **options):
    def misread(index):
        given = weight(index)
        return (
            replace(given, scales=given.scales.float().flip(1).to(given.scales.dtype))
            if isinstance(given, Quantised)
            else given
        )

    return right(count, misread, **options)


def widens_the_window(right, *arguments):
    *before, cache, out = arguments
    right(*before, replace(cache, window=cache.window + 1), out)


def reads_the_first_rows_table(right, queries, options, rows, cache, out):
    right(queries, options, replace(rows, slots=rows.slots[:1].repeat(len(rows.slots))), cache, out)


def forgets_the_first_span(right, queries, options, rows, cache, out):
    right(queries, options, rows, replace(cache, first=256 if rows.positions.min() > 256 else 0), out)


def without(setting, neutral):
    def fault(right, logits, samples, state, out):
        right(logits, samples, replace(state, **{setting: torch.full_like(getattr(state, setting), neutral)}), out)

    return fault


def rounds_by_batch_size(right, x, matrix, out, **options):
    right(x, matrix, out, **options)
    if len(x) > 32:
        out[-1, 0] = out[-1, 0].nextafter(torch.tensor(torch.inf))


def rounds_apart(when):
    def fault(right, queries, options, rows, cache, out):
        right(queries, replace(options, scale=options.scale * (1 + 1e-3 * when(rows))), rows, cache, out)

    return fault


def fails_to_compile(*_, **__):
    raise RuntimeError("out of resource: shared memory")


WRONG = {
    "a short depth": ("linear,", "linear", drops_the_last_inputs),
    "one value": ("linear,", "linear", spoils_one_value_of_a_large_batch),
    "an unwritten row": ("linear,", "linear", skips_the_last_row),
    "no bias": ("linear,", "pack", lambda right, weight, bias: right(weight)),
    "no add": ("linear with add", "linear", lambda right, *arguments, add: right(*arguments)),
    "fp4 scales": ("linear with add", "pack_stack", misplaces_scales),
    "fp8 scales": ("gated_linear", "pack_stack", misplaces_scales),
    "activation": (
        "gated_linear",
        "gated_linear",
        lambda right, x, matrix, _, out: right(x, matrix, Activation.GELU_TANH, out),
    ),
    "per head": ("linear_per_head", "linear_per_head", drops_the_last_inputs),
    "epsilon": ("rms_norm", "rms_norm", lambda right, x, weight, eps, out: right(x, weight, 0.0, out)),
    "router's bias": ("experts", "route", lambda right, logits, bias, *rest: right(logits, bias * 0, *rest)),
    "rotation": ("attention", "rotate_and_store", lambda right, x, table, *rest: right(x, table.roll(1, 0), *rest)),
    "window": ("attention", "attention", widens_the_window),
    "another's table": ("attention", "attention", reads_the_first_rows_table),
    "latent window": ("latent_attention", "latent_attention", widens_the_window),
    "top_k": ("sample", "sample", without("top_k", 0)),
    "top_p": ("sample", "sample", without("top_p", 1)),
    "min_p": ("sample", "sample", without("min_p", 0)),
    "seed": ("sample", "sample", without("noise_key", 0)),
    "bias": ("sample", "sample", without("bias_count", 0)),
    "bans": ("sample", "sample", without("ban_count", 0)),
    "mask": (
        "sample",
        "sample",
        lambda right, x, samples, *rest: right(x, replace(samples, guided=samples.relaxed), *rest),
    ),
    "logprobs": ("logprobs, values", "logprobs", lambda right, logits, *rest: right(logits * 1.01, *rest)),
    "an exception": ("linear,", "linear", fails_to_compile),
}


@pytest.mark.parametrize("name", SCHEMES)
def test_it_has_weights_for_every_scheme(name):
    lengths = unpack(Inputs(torch.bfloat16).weight(8, 576, SCHEMES[name])).float().norm(dim=1)
    assert lengths.min() > 0.5 and lengths.max() < 2


def test_right_kernels_pass():
    shapes = replace(SHAPES, fp8_kv_cache=(False, True))
    findings = [run_check(*check, promised=True) for check in list_checks(planted(), shapes, EFFORT).items()]
    assert len(findings) == 17
    assert [finding for finding in findings if finding.failed] == []


@pytest.mark.parametrize("option", ["sinks", "soft_cap"])
def test_an_option_of_attention_that_is_forgotten_is_found(option):
    def forgets_it(right, queries, options, *rest):
        right(queries, replace(options, **{option: None}), *rest)

    shapes = replace(SHAPES, attention=(GroupedHeads(4, 2, 32, sinks=True, soft_cap=10.0),))
    assert finding(planted("attention", forgets_it), "attention", shapes).wrong


def test_capped_logits_and_partial_rope_are_checked_where_a_model_has_them(checkpoint):
    def shapes_of(name):
        config = EngineConfig(model=str(checkpoint(name)))
        return model_shapes(read_config_only(config), config, Shard())

    def forgets_the_factor(right, x, cap):
        right(x, 1.0)

    def turns_too_little(right, qkv, rotations, *rest):
        right(qkv, rotations[:, 2:].contiguous(), *rest)

    gemma, minimax = shapes_of("gemma4-experts"), shapes_of("minimax-m2")
    assert gemma.experts and minimax.attention[0].rotated_dims == 6
    assert not finding(planted(), "soft_cap", gemma).failed
    assert finding(planted("soft_cap", forgets_the_factor), "soft_cap", gemma).wrong
    assert not finding(planted(), "attention", minimax).failed
    assert finding(planted("rotate_and_store", turns_too_little), "attention", minimax).wrong


@pytest.mark.parametrize(("name", "kernel", "fault"), WRONG.values(), ids=WRONG)
def test_a_wrong_kernel_is_found(name, kernel, fault):
    found = finding(planted(kernel, fault), name)
    assert found.wrong
    assert ("raised" in found.wrong) == (fault is fails_to_compile)


def test_a_fault_beyond_the_first_span_is_found():
    found = finding(planted("attention", forgets_the_first_span), "attention", replace(SHAPES, windowed=(False,)))
    assert "relative error" in found.wrong


@pytest.mark.parametrize(
    ("name", "fault", "how"),
    [
        ("linear", rounds_by_batch_size, "in a batch of 40"),
        ("attention", rounds_apart(lambda rows: len(rows.slots) == 100), "prefilled in chunks"),
        (
            "attention",
            rounds_apart(lambda rows: rows.longest_tile == 1 < len(rows.slots)),
            "decoded beside other decodes",
        ),
    ],
)
def test_other_bits_break_the_promise_but_are_not_wrong(name, fault, how):
    found = finding(planted(name, fault), name)
    assert (found.wrong, found.broken) == (None, how)


def test_fp8_activations_are_right_on_a_gpu_where_a_misplaced_scale_is_still_wrong():
    shapes = replace(SHAPES, projections=(Projection(32, 256, scheme=FP8_BY_BLOCK),))
    effort = EFFORT._replace(batch_sizes=(17,))
    ops = load_kernels("cuda", torch.bfloat16, 1)
    found = finding(ops, "linear", shapes, effort)
    assert not found.failed
    assert found.comparison.rms_error > 0.01 or not ops.card.has_fp8

    right = ops.pack_stack
    ops.pack_stack = lambda *arguments, **options: misplaces_scales(right, *arguments, **options)
    assert "relative error" in finding(ops, "linear", shapes, effort).wrong


def test_the_shapes_are_those_of_one_rank_with_the_models_quantisation(start):
    declared = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    message = start(declared, tp_size=2, quantization="int8", kv_cache_config={"dtype": "fp8"})
    shapes = model_shapes(message.model, message.config, Shard.of_rank(1, message.config))
    assert shapes.attention == (GroupedHeads(2, 1, 32),)
    assert shapes.fp8_kv_cache == (True,)
    assert Projection(128, 128, activation=Activation.SILU, scheme=FP8_BY_BLOCK) in shapes.projections
    assert shapes.projections[-1] == Projection(250, 128, scheme=INT8)


def test_the_command_needs_only_a_config(start):
    done = subprocess.run([COMMAND, "check", start().config.model, "--device", "cpu"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("# actors-engine check\n\n- actors-engine: ")
    assert f"- torch: {torch.__version__}\n" in done.stdout
    assert "| gated_linear, 128 to 256, plain weights | agrees |" in done.stdout
    assert "**Passed.**" in done.stdout
    assert "| attention, 4/2 heads of 32, prefill of 1024 |" in done.stdout


@pytest.mark.parametrize(
    ("fault", "deterministic", "passes", "line"),
    [
        (drops_the_last_inputs, True, False, "- Wrong result from `linear, 128 to 256, plain weights`"),
        (rounds_by_batch_size, True, False, "- Other bits from `linear, 128 to 256, plain weights`: in a batch of 40."),
        (rounds_by_batch_size, False, True, "| not checked |"),
    ],
)
def test_the_report_names_what_failed(start, monkeypatch, capsys, fault, deterministic, passes, line):
    monkeypatch.setattr(command, "load_kernels", lambda *_: planted("linear", fault))
    monkeypatch.setattr(command, "ON_A_CPU", EFFORT)
    monkeypatch.setattr(speeds, "CPU_SIZES", speeds.CPU_SIZES._replace(beyond_caches=2**16, square=32, context=32))
    message = start(deterministic=deterministic)
    assert command.check_and_report(message.config, message.model) == passes
    assert line in capsys.readouterr().out


def start_with(message, kernel=None, fault=None):
    """Returns whether the kernels were checked, and the warnings."""
    said = []
    first_start.check_at_first_start(message, planted(), lambda: planted(kernel, fault), said.append)
    return bool(said), [word.text for word in said if isinstance(word, m.Warned)]


def test_a_pass_is_remembered_for_what_was_checked(start):
    assert start_with(start()) == (True, [])
    assert start_with(start(max_batch_size=3)) == (False, [])
    assert start_with(start({"hidden_size": 64})) == (True, [])
    assert start_with(start(kv_cache_config={"dtype": "fp8"})) == (True, [])


def test_an_unwritable_cache_does_not_stop_the_start(start, records):
    records.parent.write_text("a file, where the folder would be")
    assert start_with(start()) == (True, [])


def test_a_wrong_kernel_stops_the_start_unless_that_is_allowed(start, records):
    with pytest.raises(ConfigError, match=r"`linear, 128 to 256, .*`actors-engine check .*allow_failed_kernel_check"):
        start_with(start(), "linear", drops_the_last_inputs)
    _, [warning] = start_with(start(allow_failed_kernel_check=True), "linear", drops_the_last_inputs)
    assert "fails its check" in warning
    assert not records.exists()


def test_a_broken_promise_is_a_warning_at_every_start_that_makes_it(start):
    assert start_with(start(deterministic=False), "linear", rounds_by_batch_size) == (True, [])
    for _ in range(2):
        _, [warning] = start_with(start(), "linear", rounds_by_batch_size)
        assert "same-bits promise" in warning


def test_too_little_memory_is_neither_a_pass_nor_a_failure(start, records):
    def runs_out(*_, **__):
        raise torch.OutOfMemoryError

    _, [warning] = start_with(start(), "linear", runs_out)
    assert "too little free memory" in warning
    assert not records.exists()


def test_the_spare_kernels_are_gone_before_memory_is_handed_back(start, monkeypatch):
    monkeypatch.setattr(first_start, "gc", gc)
    spares, alive = [], []

    def load_spare():
        spare = planted("linear", lambda right, *arguments, **options: right(*arguments, **options))  # a cycle
        spares.append(weakref.ref(spare))
        return spare

    ops = planted()
    ops.device = SimpleNamespace(place=ops.device.place, free_bytes=lambda: alive.append(spares[0]() is not None))
    first_start.check_at_first_start(start(), ops, load_spare, lambda _: None)
    assert alive == [False]


def test_only_the_first_runner_on_a_real_gpu_is_checked(start, monkeypatch):
    def stop(why):
        def raising(*_):
            raise ConfigError(why)

        return raising

    monkeypatch.setattr(loading, "check_at_first_start", stop("checked"))
    monkeypatch.setattr(loading, "Blueprint", stop("went on"))
    for place, layout, outcome in [("cuda", None, "checked"), ("cuda", "given", "went on"), ("cpu", None, "went on")]:
        kernels = SimpleNamespace(device=SimpleNamespace(place=torch.device(place)), arithmetic="")
        monkeypatch.setattr(loading, "load_kernels", lambda *_, kernels=kernels: kernels)
        with pytest.raises(ConfigError, match=outcome):
            load_alone(structs.replace(start(), layout=layout))


async def test_a_runners_warning_reaches_the_log(checkpoint, caplog):
    async def runner(inbox, post):
        async def warning_first(address, heard):
            if isinstance(heard.message, m.Ready):
                [warned] = FrameDecoder(m.FromRunner).feed(frame(m.Warned("the promise is broken")))
                await post(address, m.Incoming(heard.epoch, warned))
            await post(address, heard)

        await LocalRunner()(inbox, warning_first)

    async with local_runtime(checkpoint(), hosts={m.Address.RUNNER: runner}, kernels="reference").open():
        assert "the promise is broken" in caplog.messages


def test_an_encoders_own_kernels_are_checked(tmp_path):
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 96}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert", **sizes}))
    config = EngineConfig(model=str(tmp_path))
    shapes = model_shapes(read_config_only(config), config, Shard())
    for kernel in ("full_attention", "layer_norm", "activate", "pool"):
        assert not finding(planted(), kernel, shapes).failed
        assert finding(planted(kernel, drops_the_last_inputs), kernel, shapes).wrong


def test_an_image_encoders_own_kernels_are_checked(tmp_path):
    config = EngineConfig(model=str(images.save("idefics3", tmp_path)))
    shapes = model_shapes(read_checkpoint(config)[0], config, Shard())
    for kernel in ("full_attention", "layer_norm", "activate"):
        assert not finding(planted(), kernel, shapes).failed
        assert finding(planted(kernel, drops_the_last_inputs), kernel, shapes).wrong


@pytest.mark.soak
def test_the_adapters_kernel_is_checked_if_they_are_enabled(start):
    def takes_the_first_slots_scale(right, x, low_rank, *rest):
        right(x, replace(low_rank, scales=low_rank.scales[:1].repeat(2)), *rest)

    message = start(enable_lora=True)
    shapes = model_shapes(message.model, message.config, Shard())
    assert not finding(planted(), "add_low_rank", shapes).failed
    for fault in (drops_the_last_inputs, takes_the_first_slots_scale):
        assert finding(planted("add_low_rank", fault), "add_low_rank", shapes).wrong
