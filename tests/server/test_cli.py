import os
import pty
import re
import signal
import socket
import subprocess

import click
import pytest
from click.testing import CliRunner

from actors_engine import ConfigError
from actors_engine.server.cli.main import commands
from actors_engine.server.cli.options import HELP_GROUPS, Command, engine_flags, read_options
from support import SMOLLM
from support.processes import COMMAND, eventually, is_gone, runner_of

pytestmark = pytest.mark.slow


def command(*arguments, **options):
    return subprocess.run([COMMAND, *map(str, arguments)], capture_output=True, timeout=180, **options)


@click.command(cls=Command, context_settings={"token_normalize_func": lambda name: name.replace("-", "_")})
@click.argument("model")
@engine_flags
def configure(model, **flags):
    return read_options(model, flags)[0]


def parse(*arguments):
    return configure(list(map(str, arguments)), standalone_mode=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_then_flags_then_set(tmp_path, encoding):
    file = tmp_path / "options.yaml"
    text = "max_batch_size: 3\n\nmax_num_tokens: 4\nscheduler_config:\n"
    text += "kv_cache_config:\n  max_tokens: 640\n  tokens_per_block: 8\n"
    file.write_text(text, encoding, newline="\r\n")
    config = parse(
        "m", "--set", "max_num_tokens=6", "--max-num-tokens", 5, "--kv_cache_tokens-per-block=16", "--config", file
    )
    assert (config.max_batch_size, config.max_num_tokens) == (3, 6)
    assert (config.kv_cache_config.max_tokens, config.kv_cache_config.tokens_per_block) == (640, 16)


def test_yaml_may_have_dotted_names_and_the_servers_options(tmp_path):
    (tmp_path / "a.yaml").write_text("kv_cache_config.max_tokens: 64\nport: 9000\nrevision: 2024-13-45\n")
    config, server = read_options("m", {"file": tmp_path / "a.yaml", "sets": ()})
    assert (config.kv_cache_config.max_tokens, config.revision, server.port) == (64, "2024-13-45", 9000)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kv_cache_config: {max_tokens: 64}\nkv_cache_config: {}", "line 2: kv_cache_config is given twice"),
        ("kv_cache_config: &a {b: *a}", "unknown option 'kv_cache_config.b'"),
        ("a: [", "not valid YAML"),
        ("just words", "holds no options"),
        ("typo: {}", "unknown option 'typo'"),
        ("model: another", "option model is another, but the command names m"),
        ("served_modl_name: x", "did you mean served_model_name"),
        ("enable_atention_dp: false", "did you mean enable_attention_dp"),
        ("pytorch_backend_config: {kv_cache_config: {max_tokns: 1}}", "did you mean kv_cache_config.max_tokens"),
    ],
)
def test_bad_yaml_is_refused(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        parse("m", "--config", tmp_path / "a.yaml")


def test_a_list_is_written_with_commas():
    assert parse("m", "--max_attention_window", "[4, 8]") == parse(
        "m", "--set", "kv_cache_config.max_attention_window=4,8"
    )
    assert parse("m", "--max_attention_window", "4").kv_cache_config.max_attention_window == [4]


def test_a_switch_stands_alone_or_takes_a_word():
    assert parse("--trust-remote-code", "m").trust_remote_code
    assert parse("m", "--trust_remote_code", "true").trust_remote_code
    assert not parse("--enable_chunked_prefill", "False", "m").enable_chunked_prefill


def test_a_real_model_answers_a_piped_prompt():
    done = command("run", SMOLLM, input=b"\xef\xbb\xbfWhat is the capital of France?\r\n")
    assert done.returncode == 0
    assert done.stdout.startswith(b"The capital of France is Paris.")
    assert b"tokens/s" in done.stderr


def test_a_terminal_holds_a_chat(checkpoint):
    ours, theirs = pty.openpty()
    arguments = [COMMAND, "run", checkpoint(), "--max_tokens", "1", "--system", "Be brief."]
    with subprocess.Popen(
        arguments, stdin=theirs, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as chat:
        os.write(ours, b"Hi\nHi\n/clear\nHi\n/help\n/clear\n/system\nHi\n\x04")
        said = chat.stderr.read()
    first, second, after_clear, without_system = map(int, re.findall(r"(\d+) prompt tokens", said))
    assert chat.returncode == 0
    assert without_system == 20 < first == after_clear < second
    assert "/system TEXT" in said


def test_the_help_has_every_flag_in_a_group():
    text = CliRunner().invoke(commands, ["serve", "--help"]).output
    groups = dict(re.findall(r"^(\w.*):\n((?:  .*\n)+)", text, re.MULTILINE))
    assert groups.keys() == {"Options", *HELP_GROUPS.values()}
    assert "--port" in groups["Server"] and "--kv_cache_max_tokens" in groups["KV cache"]
    assert max(len(re.findall("^  --", flags, re.MULTILINE)) for flags in groups.values()) <= 16


@pytest.mark.parametrize(("verb", "moment"), [("run", "loading"), ("run", "answering"), ("serve", "loading")])
def test_ctrl_c_leaves_nothing_behind(verb, moment):
    rest = ["1, 2, 3, 4, 5,", "--raw"] if verb == "run" else ["--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([COMMAND, verb, SMOLLM, *rest], start_new_session=True, **pipes) as process:
        runner = eventually(lambda: runner_of(process.pid))
        if moment == "answering":
            assert process.stdout.read(2) == b" 6"
        os.killpg(process.pid, signal.SIGINT)
        assert b"Traceback" not in process.communicate(timeout=30)[1]
    assert process.returncode == (130 if verb == "run" else 0)
    assert is_gone(runner)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "./absent", "Hi"], "there is no folder ./absent"),
        (["run", "not a name", "Hi"], "neither a folder nor a model on the hub"),
        (["run", "m", "Hi", "--max_bach_size", "1"], "--max_batch_size"),
        (["run", "m", "Hi", "--temperature", "-1"], "temperature"),
        (["serve", "m", "--dtype", "int4"], "must be one of auto"),
        (["serve", "m", "--config", "absent.yaml"], "cannot read absent.yaml"),
        (["serve", "m", "--port", "TAKEN"], "already in use; choose another with --port"),
        pytest.param(["run", "MODEL", "a" * 99, "--max_seq_len", "64"], "max_seq_len is 64", marks=pytest.mark.soak),
        (
            ["serve", "MODEL", "--port", "0", "--kv_cache_max_tokens", "64", "--max_seq_len", "65"],
            "sequence of 64 tokens",
        ),
    ],
)
def test_bad_input_gets_one_line(checkpoint, arguments, message):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = command(
            *({"TAKEN": taken.getsockname()[1], "MODEL": checkpoint()}.get(a, a) for a in arguments), text=True
        )
    (line,) = [line for line in done.stderr.splitlines() if not line.endswith("...")]  # the stages of loading
    assert done.returncode != 0
    assert line.startswith("error: ")
    assert message in line
