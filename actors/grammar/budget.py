"""How much work a tool's rules for any order may take.

Work is counted and never timed, so that the same request always gets the same grammar. The unit is one character of
grammar, which takes up to a microsecond to write and compile.
"""

from ...protocol.constraints import Calls, ToolSchema

FOR_A_REQUEST = 3_000_000  # in equal shares for its tools
FOR_A_CHARACTER_OF_SCHEMA = 3  # more

COST_OF_A_PART = 5  # each time that a schema is looked at or combined with others
COST_OF_A_CHECK = 700  # llguidance's own cost for any grammar, however short
COST_OF_A_COPY = 10  # for each character of a leaf that repeats definitions, as those can grow with the square


class OverBudgetError(Exception):
    """The rules would take more work than the tool is allowed."""


class Budget:
    def __init__(self, allowance: int) -> None:
        self._left = allowance

    def spend(self, work: int) -> None:
        self._left -= work
        if self._left < 0:
            raise OverBudgetError


def allowance_for(tool: ToolSchema, calls: Calls) -> int:
    return FOR_A_REQUEST // len(calls.tools) + FOR_A_CHARACTER_OF_SCHEMA * len(tool.schema)
