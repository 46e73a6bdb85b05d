"""The limits of one compile, on back ends that misbehave."""

import subprocess
import sys

import pytest

SCRIPT = """
import os, time
from actors_engine.actors.grammar import compiler
from actors_engine.protocol.constraints import Grammar
from actors_engine.protocol.messages import grammar as g

class Backend:
    def compile(self, grammar):
        {behaviour}

compiler.MAX_SECONDS = 1
fork = compiler.Fork(Backend(), g.Compile(1, Grammar("regex", "a")))
while not (outcome := fork.read()):
    pass
print(outcome)
"""


@pytest.mark.parametrize(
    ("behaviour", "outcome"),
    [
        ("return str(len(bytes(2**29)))", "Compiled"),
        ("return str(len(bytes(2**31)))", "it is too large"),
        ("time.sleep(60)", "takes more than 1 s"),
        ("os.abort()", "crashed the compiler"),
    ],
)
def test_a_compile_has_a_deadline_and_a_memory_cap(behaviour, outcome):
    assert outcome in subprocess.check_output([sys.executable, "-c", SCRIPT.format(behaviour=behaviour)], text=True)
