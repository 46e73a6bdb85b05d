"""`actors-engine run --input --output`: a file of requests in OpenAI's batch format.

A row's id is a hash of the model and of its line, so the output file alone says what is left to do.
"""

import contextlib
import fcntl
import hashlib
import os
import signal
from collections import Counter
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

import msgspec
import trio
from msgspec import Raw, Struct

from ...protocol.config.server import ChatConfig
from ...protocol.errors import ConfigError, EngineError, RequestError, UnavailableError
from ..api.adapters import may_read_paths
from ..api.bodies import Json
from ..api.decoding import MAX_BODY_BYTES
from ..api.errors import error_body, status_of
from ..api.openai.responses import StreamedRefusal
from ..api.routes import READERS
from ..api.service import ApiService
from ..concurrency import in_thread
from ..engine.engine_runtime import EngineRuntime
from ..engine.progress import BatchProgress
from ..files import read_lines
from ..log import log

HOW_TO_RESUME = "run the command again to resume"
ID_PREFIX = "batch_req_"
ROW_START = b'{"id":"' + ID_PREFIX.encode()


class CustomId(Struct):
    """The one field that is read even from a line that is otherwise invalid."""

    custom_id: Any = None


class BatchRequest(Struct, forbid_unknown_fields=True):
    custom_id: str | int
    body: Raw
    url: str = "/v1/chat/completions"
    method: Literal["POST"] = "POST"


class BatchResult(Struct):
    id: str
    custom_id: Any
    response: Raw  # a model may write numbers that no float holds
    error: Json | None

    @property
    def succeeded(self) -> bool:
        return self.error is None


class InputLine(NamedTuple):
    id: str
    number: int
    data: bytes
    custom_id: Any
    is_repeat: bool  # of an earlier line's custom_id


def read_input(path: str, model: str) -> list[InputLine]:
    lines = []
    copies = Counter[bytes]()
    names = set()
    for number, data in read_lines(path):
        copies[data] += 1
        digest = hashlib.sha256(b"%a %d %s" % (model, copies[data], data)).hexdigest()[:32]
        try:
            name = msgspec.json.decode(data, type=CustomId).custom_id
        except (ValueError, RecursionError):
            name = None
        name = name if isinstance(name, str | int) else None
        lines.append(InputLine(ID_PREFIX + digest, number, data, name, name is not None and name in names))
        names.add(name)
    return lines


class OutputFile:
    """The results, appended a whole row at a time. The file is locked, so that a second run cannot repeat a row."""

    def __init__(self, path: str, lines: list[InputLine]) -> None:
        self._path = path
        self.outcomes: dict[str, bool] = {}  # by id: whether it succeeded
        try:
            self._file: BinaryIO = open(path, "ab", buffering=0)  # noqa: SIM115
            if os.path.isfile(path):
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._resume(path, {line.id for line in lines})
        except BlockingIOError:
            raise ConfigError(f"another run is writing to {path}") from None
        except OSError as error:
            raise ConfigError(f"cannot write to {path}: {error.strerror}") from None

    def _resume(self, path: str, ids: set[str]) -> None:
        """Keep the rows that succeeded. The others are tried again: their lines may have been corrected."""
        kept = []
        lines = read_lines(path)
        for number, data in lines:
            try:
                row = msgspec.json.decode(data, type=BatchResult)
            except (ValueError, RecursionError):
                if number == lines[-1][0] and (data.startswith(ROW_START) or ROW_START.startswith(data)):
                    continue  # the write that was interrupted
                raise ConfigError(f"line {number} of {path} is not a batch result; choose another --output") from None
            if row.succeeded and row.id not in ids:
                raise ConfigError(
                    f"line {number} of {path} is a result of another input or model; choose another --output"
                )
            if row.succeeded:
                kept.append(data + b"\n")
                self.outcomes[row.id] = True
        if (content := b"".join(kept)) != Path(path).read_bytes():
            self._replace(Path(path).resolve(), content)

    def _replace(self, path: Path, content: bytes) -> None:
        temporary = path.with_name(f".{path.name}.part")
        file = open(temporary, "wb", buffering=0)  # noqa: SIM115
        fcntl.flock(file, fcntl.LOCK_EX)
        os.fchmod(file.fileno(), path.stat().st_mode)
        old = self._file
        self._file = file
        self._write(content)
        os.fsync(file.fileno())
        temporary.replace(path)
        old.close()

    def add(self, row: BatchResult) -> None:
        try:
            self._write(msgspec.json.encode(row) + b"\n")
        except OSError as error:
            raise ConfigError(f"cannot write to {self._path}: {error.strerror}; {HOW_TO_RESUME}") from None
        self.outcomes[row.id] = row.succeeded

    def _write(self, data: bytes) -> None:
        while data:
            data = data[self._file.write(data) :]


async def run_batch(runtime: EngineRuntime, options: ChatConfig, source: str, target: str) -> int:
    """Returns how many lines failed."""
    if os.path.exists(target) and os.path.exists(source) and os.path.samefile(source, target):
        raise ConfigError("--input and --output are the same file; choose another --output")
    lines = read_input(source, runtime.config.model)
    output = OutputFile(target, lines)
    pending = [line for line in lines if line.id not in output.outcomes]
    if len(pending) < len(lines):
        log.info("%d of %d requests are already done in %s", len(lines) - len(pending), len(lines), target)
    if pending:
        try:
            async with runtime.open():
                await _answer_all(ApiService(runtime, options), pending, output, runtime.config.max_batch_size)
        finally:
            if 0 < len(output.outcomes) < len(lines):
                log.info("stopped after %d of %d requests; %s", len(output.outcomes), len(lines), HOW_TO_RESUME)
    failed = list(output.outcomes.values()).count(False)
    log.info("%d requests succeeded and %d failed; the results are in %s", len(lines) - failed, failed, target)
    return failed


async def _answer_all(service: ApiService, lines: list[InputLine], output: OutputFile, slots: int) -> None:
    async def work() -> None:
        for line in remaining:
            row = await _answer(service, line)
            if service.runtime.failure:  # the engine failed, not this line
                nursery.cancel_scope.cancel()
                return
            output.add(row)
            progress.add_one()

    may_read_paths.set(True)  # the file is the user's own
    remaining = iter(lines)
    log.info("answering %d requests; if this is stopped, %s", len(lines), HOW_TO_RESUME)
    with BatchProgress(len(lines)) as progress:
        async with _interruptible(), trio.open_nursery() as nursery:
            for _ in range(2 * slots):  # so that one waits for each slot
                nursery.start_soon(work)
    if service.runtime.failure:
        raise UnavailableError(service.runtime.failure)


@contextlib.asynccontextmanager
async def _interruptible() -> AsyncIterator[None]:
    """Ctrl-C ends this block first. If it interrupted an actor, every open request would fail and leave a row."""

    async def watch() -> None:
        await anext(signals)
        raise KeyboardInterrupt

    with trio.open_signal_receiver(signal.SIGINT) as signals:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch)
            yield
            nursery.cancel_scope.cancel()


async def _answer(service: ApiService, line: InputLine) -> BatchResult:
    request = None
    reply = None
    try:
        request = _read_request(line)
        reply = await in_thread(READERS[request.url], service, bytes(request.body))
        await reply.start(reply.id, in_turn=True)
        response = {"status_code": 200, "request_id": reply.id, "body": Raw(b"".join(await reply.whole()))}
        return BatchResult(line.id, line.custom_id, Raw(msgspec.json.encode(response)), None)
    except (EngineError, StreamedRefusal) as raised:
        error = raised.error if isinstance(raised, StreamedRefusal) else raised
        code = getattr(error, "code", None) or ("invalid_request" if status_of(error) == 400 else "server_error")
        refusal = {"status_code": status_of(error), "body": error_body(request.url, error)} if request else None
        failure = {"code": code, "message": f"line {line.number}: {error}"}
        return BatchResult(line.id, line.custom_id, Raw(msgspec.json.encode(refusal)), failure)
    finally:
        if reply:
            reply.close()


def _read_request(line: InputLine) -> BatchRequest:
    if len(line.data) > MAX_BODY_BYTES:
        raise RequestError(f"the line has {len(line.data)} bytes; the limit is {MAX_BODY_BYTES}")
    try:
        request = msgspec.json.decode(line.data, type=BatchRequest)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the line is not a JSON object with custom_id, url and body: {error}") from None
    if request.url not in READERS:
        raise RequestError(f"url must be one of {', '.join(READERS)}")
    if line.is_repeat:
        raise RequestError("an earlier line has the same custom_id")
    return request
