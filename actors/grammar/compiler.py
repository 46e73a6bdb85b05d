"""The compiler's process. Each grammar is compiled in a fork of its own, under a deadline and a memory cap.

So a grammar that hangs or crashes the back end holds up no other, and takes nothing with it.
"""

import contextlib
import os
import selectors
import signal

import msgspec

from ...protocol.constraints import Grammar
from ...protocol.messages import grammar as g
from ..workers.wire import ParentConnection
from ..workers.worker import connect_to_parent, die_with_parent, limit_memory
from .backend import Backend, GrammarError
from .loading import load_backend

MAX_SECONDS = 10
SECONDS_FOR_A_MIB_OF_TOOLS = 5  # more; the work of reading them, and their budget for any order, grow with their size
MAX_BYTES = 2**30
MAX_COMPILED_BYTES = 2**26
MAX_CAUSE = 400  # characters; back ends quote whole grammars


def compile_or_refuse(backend: Backend, order: g.Compile) -> g.Compiled | g.Refused:
    try:
        compiled = backend.compile(order.grammar)
        if len(compiled) > MAX_COMPILED_BYTES:
            raise MemoryError
        return g.Compiled(order.id, compiled)
    except GrammarError as error:
        return _refusal(order, str(error), error.param)
    except (MemoryError, RecursionError):
        cause = "it is too large or too deeply nested"
    except KeyError as error:
        cause = f"it lacks the field {error}"
    except Exception as error:  # something in it has a shape that neither we nor the back end expected
        cause = f"it is malformed: {error}"
    return _refusal(order, cause)


def _refusal(order: g.Compile, cause: str, param: str | None = None) -> g.Refused:
    subjects = ["tools"] if order.grammar.calls else []
    if order.grammar.constrains_answer:
        subjects.append(g.NAMES[order.grammar.kind])
    one_line = " ".join(cause.split())[:MAX_CAUSE]
    return g.Refused(order.id, f"the {' and the '.join(subjects)} cannot be used: {one_line}", param)


def seconds_allowed(grammar: Grammar) -> int:
    size = sum(len(tool.schema) for tool in grammar.calls.tools) if grammar.calls else 0
    return MAX_SECONDS + SECONDS_FOR_A_MIB_OF_TOOLS * size // 2**20


class Fork:
    def __init__(self, backend: Backend, order: g.Compile) -> None:
        self.order = order
        self._answer = bytearray()
        self._seconds = seconds_allowed(order.grammar)
        self.pipe, theirs = os.pipe()
        parent = os.getpid()
        self._pid = os.fork()
        if not self._pid:
            try:
                die_with_parent(parent)
                limit_memory(MAX_BYTES)
                signal.alarm(self._seconds)
                os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a crash is the client's news, not the log's
                with open(theirs, "wb") as pipe:
                    pipe.write(msgspec.msgpack.encode(compile_or_refuse(backend, order)))
                os._exit(0)
            finally:
                os._exit(1)
        os.close(theirs)

    def read(self) -> g.Compiled | g.Refused | None:
        """The outcome, once the fork has exited."""
        if data := os.read(self.pipe, 2**20):
            self._answer += data
            return None
        status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        if status == -signal.SIGALRM:
            return _refusal(self.order, f"it takes more than {self._seconds} s to compile")
        if status:
            return _refusal(self.order, f"it crashed the compiler, or needs more than {MAX_BYTES // 2**20} MiB")
        outcome: g.Compiled | g.Refused = msgspec.msgpack.decode(self._answer, type=g.Compiled | g.Refused)
        return outcome


def run(parent: ParentConnection) -> None:
    backend = load_backend(parent.receive())
    selector = selectors.DefaultSelector()
    selector.register(parent, selectors.EVENT_READ)
    while True:
        while parent.has_message():
            fork = Fork(backend, parent.receive())
            selector.register(fork.pipe, selectors.EVENT_READ, fork)
        for key, _ in selector.select():
            if key.data is None:
                parent.read()
            elif outcome := key.data.read():
                selector.unregister(key.fd)
                os.close(key.fd)
                parent.send(outcome)


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):
        run(connect_to_parent(g.ToCompiler))
