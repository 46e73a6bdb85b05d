"""Reads what ptxas has made of a kernel: its inner loop, and what that waits for."""

import re
import subprocess
import tempfile
from typing import NamedTuple

from triton import knobs

LABEL = re.compile(r"^(\.L_x_\d+):")
INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+ )?(\S+) ?(.*?) ?;")
REGISTER_OPERAND_WIDTH = 4  # registers that a wgmma reads its left operand from


class Instruction(NamedTuple):
    name: str
    operands: list[str]

    @property
    def written_registers(self):
        if not self.operands or self.name.startswith(("ST", "LDGSTS")) or "GMMA" in self.name:
            return set()
        width = 4 if ".128" in self.name or self.name.endswith(".4") else 2 if re.search(r"\.64|WIDE", self.name) else 1
        return registers(self.operands[0], width)


def registers(operand, width):
    match = re.fullmatch(r"R(\d+)(\.reuse)?", operand)
    return set(range(int(match[1]), int(match[1]) + width)) if match else set()


def disassemble(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)


def inner_loop(listing):
    """The shortest loop that uses tensor cores."""
    labels = {}
    code = []
    loops = []
    for line in listing.splitlines():
        if label := LABEL.match(line):
            labels[label[1]] = len(code)
        elif match := INSTRUCTION.search(line):
            code.append(Instruction(match[1], match[2].split(", ")))
            target = re.search(r"\.L_x_\d+", match[2])
            if match[1].startswith("BRA") and target and target[0] in labels:
                loops.append(code[labels[target[0]] :])
    return min(
        (loop for loop in loops if any(re.search("[HQ]G?MMA", instruction.name) for instruction in loop)), key=len
    )


def spills(loop):
    return [instruction.name for instruction in loop if instruction.name.startswith(("LDL", "STL"))]


def loads_ahead(loop):
    """Whether the loop asks for later steps' operands, and never waits for the latest that it has asked for."""
    names = {instruction.name.split(".")[0] for instruction in loop}
    pending = [
        int(instruction.operands[1], 16)
        for instruction in loop
        if instruction.name == "DEPBAR.LE" and instruction.operands[0] == "SB0"
    ]
    return "UTMALDG" in names or ("LDGSTS" in names and bool(pending) and min(pending) > 0)


def register_races(loop):
    """Writes to registers that a wgmma, which has not been waited for, takes its left operand from."""
    groups, races = [set()], []  # of wgmmas in flight, oldest first; the last is still open
    for instruction in loop + loop:
        if "GMMA" in instruction.name:
            groups[-1] |= registers(instruction.operands[1], REGISTER_OPERAND_WIDTH)
            if "gsb0" in instruction.operands:
                groups.append(set())
        elif instruction.name == "WARPGROUP.DEPBAR.LE":
            groups = groups[-1 - int(instruction.operands[1], 16) :]
        elif any(instruction.written_registers & group for group in groups):
            races.append(instruction.name)
    return races
