"""The commands that work through many requests."""

import json
import signal
import subprocess
from types import SimpleNamespace

import pytest
from msgspec import Raw

from actors_engine import ConfigError
from actors_engine.server.cli.batch import BatchResult, OutputFile, read_input
from actors_engine.server.engine import progress
from support import tiny
from support.processes import COMMAND, eventually

(NEWLINE,) = tiny.byte_tokenizer().encode("\n")


def entry(name, url="/v1/completions", **body):
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body}).encode()


def rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.mark.slow
def test_a_batch_survives_bad_lines_ctrl_c_and_a_torn_row(checkpoint, plain, tmp_path):
    bodies = {f"r{n}": {"prompt": [n], "seed": n, "max_tokens": 60, "ignore_eos": True} for n in range(80)}
    good = [entry(name, **body) for name, body in bodies.items()]
    good.append(entry("chat", "/v1/chat/completions", messages=[{"role": "user", "content": "é"}], max_tokens=2))
    call = {"tools": [{"name": "f", "input_schema": {"properties": {"a": {"const": 1}}, "required": ["a"]}}]}
    call |= {"tool_choice": {"type": "tool", "name": "f"}, "logit_bias": {NEWLINE: 100}, "max_tokens": 200}
    good.insert(0, entry("call", "/v1/messages", messages=[{"role": "user", "content": "a"}], **call))
    bad = [b"{", b"\xff", entry("r0", prompt="a"), entry("url", "/v1/embeddings"), entry("body", prompt=[]), b"{"]
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes(b"\xef\xbb\xbf" + b"\r\n".join([*good[:2], b"", *bad, *good[2:]]))
    command = [COMMAND, "run", checkpoint(), "--input", source, "--output", target, "--num_threads", "1"]

    with subprocess.Popen([*command, "--max_batch_size", "2"], stderr=subprocess.PIPE, text=True) as first:
        eventually(lambda: target.exists() and target.read_bytes().count(b"\n") > 12)
        with pytest.raises(ConfigError, match="another run"):
            OutputFile(str(target), [])
        first.send_signal(signal.SIGINT)
        assert " of 88 requests; run the command again to resume" in first.stderr.read()
    assert first.returncode == 130 and b"server_error" not in target.read_bytes()
    early = [row for row in rows(target) if not row["error"]]
    assert 0 < len(early) < len(good)
    with target.open("ab") as file:
        file.write(b'{"id":"batch_req_12')
    assert subprocess.run(command, stderr=subprocess.DEVNULL).returncode == 3

    succeeded = [row for row in rows(target) if not row["error"]]
    assert succeeded[: len(early)] == early
    assert sorted(row["custom_id"] for row in succeeded) == sorted([*bodies, "call", "chat"])
    (called,) = (row["response"]["body"] for row in succeeded if row["custom_id"] == "call")
    assert called["content"][0]["input"] == {"a": 1}
    failed = sorted(row["error"]["message"].split(":")[0] for row in rows(target) if row["error"])
    assert failed == [f"line {number}" for number in range(4, 10)]
    for row in [row for row in succeeded if row["custom_id"] in bodies][::70]:
        assert row["response"]["body"]["choices"] == plain.complete(**bodies[row["custom_id"]]).json()["choices"]
    with pytest.raises(ConfigError, match="another input or model"):
        OutputFile(str(target), read_input(str(source), "another model"))
    with pytest.raises(ConfigError, match="is not a batch result"):
        OutputFile(str(source), [])


def test_a_batch_whose_output_is_redirected_logs_its_progress(monkeypatch, caplog):
    clock = iter([0, 4, 12, 13, 24])
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    with caplog.at_level("INFO", "actors_engine"), progress.BatchProgress(8) as shown:
        for _ in range(4):
            shown.add_one()
    assert caplog.messages == [
        "2 of 8 requests are done; about 00:36 left",
        "4 of 8 requests are done; about 00:24 left",
    ]


def bench(*arguments):
    return subprocess.run([COMMAND, "bench", *map(str, arguments)], capture_output=True, text=True)


def test_bench_with_made_up_prompts(plain):
    flags = ["--num_prompts", 6, "--input_len", 5, "--output_len", 9, "--request_rate", 50, "--max_concurrency", 2]
    figures = json.loads(bench(f"{plain.url}/v1", *flags, "--json").stdout)
    assert (figures["requests"], figures["failed"], figures["output_tokens"]) == (6, 0, 54)
    assert 0 < figures["first_token_ms"]["p50"] <= figures["first_token_ms"]["p99"] <= figures["request_ms"]["max"]
    failing = bench(plain.url, "--num_prompts", 2, "--input_len", 2000)
    assert failing.returncode == 1 and "failed with: HTTP 400" in failing.stdout


def test_bench_with_sharegpt_chats(plain, tmp_path):
    turns = [{"from": "system", "value": "x"}, {"from": "human", "value": "Hi"}, {"from": "gpt", "value": "abc " * 5}]
    (tmp_path / "chats.json").write_text(json.dumps([{"conversations": turns}, {"conversations": []}]), "utf-16")
    report = bench(plain.url, "--dataset", tmp_path / "chats.json", "--chat", "--num_prompts", 3)
    assert "0 failed; 60 tokens in, 15 out" in report.stdout and "Per output token (TPOT)" in report.stdout
    assert "1 of 2 chats are skipped: they are too long, or lack" in report.stderr


def test_a_full_disk_is_reported_with_the_files_name():
    with pytest.raises(ConfigError, match="cannot write to /dev/full: No space left"):
        OutputFile("/dev/full", []).add(BatchResult("batch_req_1", 1, Raw(b"null"), None))
