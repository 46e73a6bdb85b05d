"""The threads that run kernels. A whole step is one native call on each, with no Python between its launches.

Each thread starts on its own share of a launch's tasks, which keeps its reads of the weights sequential, and then
steals what is left of the others'. No thread is ever waited for unless it holds a task, so a core that the rest of
the machine needs slows a step down by no more than its share.
"""

import ctypes
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from .jit import FLOAT_ARGUMENTS, WORD_ARGUMENTS, KernelCall, compile_native
from .simd import F32, I32, I64, Builder, Pointer, Ptr, Value, call, primitive
from .target import X86

ADDRESS, TASKS, WORDS = 0, 1, 2  # the columns of a program's table
FLOATS = WORDS + WORD_ARGUMENTS
COLUMNS = FLOATS + FLOAT_ARGUMENTS

COUNTER_STRIDE = 8  # words from one counter to the next, so that each has its own cache line
MAX_SHARES = 8  # every thread looks at every share, so beyond this many, several threads start on one
SPINS_BEFORE_SLEEP = 4000


class Program:
    """Kernel calls that run one after another, as a table that native code reads."""

    def __init__(self, launches: Sequence[KernelCall]) -> None:
        self._arguments = [launch.arguments for launch in launches]
        self.scratch = max(launch.scratch for launch in launches)
        self.most_tasks = max(launch.tasks for launch in launches)
        self.table = np.zeros((len(launches), COLUMNS), np.int64)
        for row, launch in zip(self.table, launches, strict=True):
            assert len(launch.words) <= WORD_ARGUMENTS
            row[: WORDS + len(launch.words)] = launch.address, launch.tasks, *launch.words
            if launch.floats:
                row[FLOATS:].view(np.float64)[: len(launch.floats)] = launch.floats


class ThreadPool:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        words = Pointer("int64")
        native = compile_native(_work, words, types.int64, words, types.int64, types.int64, types.int64)
        self._work = _callable(native.address)
        self._scratch = [np.empty(0, np.float32) for _ in range(threads)]
        self._counters: NDArray[np.int64] = np.zeros(0, np.int64)
        self._runs = 0
        self._queues: list[SimpleQueue[tuple[Program, NDArray[np.int64]]]] = [SimpleQueue() for _ in range(threads - 1)]
        for thread in range(1, threads):
            threading.Thread(target=self._serve, args=(thread,), name=f"kernels-{thread}", daemon=True).start()

    def run(self, program: Program) -> None:
        # Fresh counters, so a thread that wakes after the run has ended finds all taken, and leaves.
        threads = min(self.threads, program.most_tasks)
        self._counters = np.zeros((len(program.table), 1 + min(threads, MAX_SHARES), COUNTER_STRIDE), np.int64)
        self._runs += 1
        for queue in self._queues[: max(threads - 1, 0)]:
            queue.put((program, self._counters))
        self._run_tasks(program, self._counters, 0)

    def progress(self) -> int:
        return (self._runs << 32) + int(self._counters.sum())

    def _serve(self, thread: int) -> None:
        while True:
            self._run_tasks(*self._queues[thread - 1].get(), thread)

    def _run_tasks(self, program: Program, counters: NDArray[np.int64], thread: int) -> None:
        if len(self._scratch[thread]) < program.scratch + 16:
            self._scratch[thread] = np.zeros(program.scratch + 16, np.float32)
        scratch = (self._scratch[thread].ctypes.data + 63) // 64 * 64
        table = program.table
        self._work(table.ctypes.data, len(table), counters.ctypes.data, counters.shape[1] - 1, thread, scratch)


def _callable(address: int) -> Callable[..., None]:
    """ctypes lets go of the GIL for the call."""
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)(address)


def _work(table: Ptr, launches: int, counters: Ptr, shares: int, thread: int, scratch: int) -> None:
    for index in range(launches):
        launch = table + index * COLUMNS
        finished = counters + index * (1 + shares) * COUNTER_STRIDE
        tasks = launch[TASKS]
        completed = 0
        for turn in range(shares):
            share = (thread + turn) % shares
            first = tasks * share // shares
            end = tasks * (share + 1) // shares
            while True:
                task = first + _fetch_add(finished + (1 + share) * COUNTER_STRIDE, 1)
                if task >= end:
                    break
                _start(launch, task, scratch)
                completed += 1
        if completed:
            _fetch_add(finished, completed)
        spins = 0
        while _load_acquire(finished) < tasks:
            spins += 1
            _pause(spins > SPINS_BEFORE_SLEEP)


@primitive(Pointer, types.none)
def _start(b: Builder, launch: Value, task: Value, scratch: Value) -> None:
    row = [b.load(b.gep(launch, [I64(column)])) for column in range(COLUMNS)]
    floats = [b.fptrunc(b.bitcast(bits, ir.DoubleType()), F32) for bits in row[FLOATS:]]
    arguments = [task, scratch, *row[WORDS:FLOATS], *floats]
    signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    b.call(b.inttoptr(row[ADDRESS], signature.as_pointer()), arguments)


@primitive(Pointer, types.int64)
def _fetch_add(b: Builder, counter: Value, amount: Value) -> Value:
    return b.atomic_rmw("add", counter, amount, "acq_rel")


@primitive(Pointer, types.int64)
def _load_acquire(b: Builder, counter: Value) -> Value:
    return b.load_atomic(counter, "acquire", 8)


@primitive(types.Boolean, types.none)
def _pause(b: Builder, long_wait: Value) -> None:
    """A long wait means that a task's thread has lost its core. Sleeping offers it this one."""
    with b.if_else(long_wait) as (sleep, spin):
        with sleep:
            call(b, "usleep", I32, I32(1))
        with spin:
            if X86:
                call(b, "llvm.x86.sse2.pause", ir.VoidType())
