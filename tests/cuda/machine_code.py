"""Reads the machine code of a CUDA binary, through NVIDIA's cuobjdump."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path
from typing import NamedTuple

# Where pip puts nvidia-cuda-cuobjdump, and the nvdisasm that it calls.
TOOLS = Path(sysconfig.get_path("purelib"), "nvidia/cu13/bin")


class Instruction(NamedTuple):
    address: int
    opcode: str  # with its modifiers, such as LDG.E.128
    operands: str
    # A load marks one of six scoreboards until its data has arrived. An instruction that needs the
    # data, or the register, waits for that scoreboard and so for every load that has marked it.
    marks: set[int]
    waits_for: set[int]


class Kernel(NamedTuple):
    name: str
    resources: dict[str, int]  # REG, STACK, SHARED, LOCAL
    instructions: list[Instruction]

    @property
    def template(self):
        return self.name.split("<")[0]

    def loops(self):
        """The instructions from the target of each backward branch to that branch."""
        for branch in self.instructions:
            target = re.search(r"0x[0-9a-f]+$", branch.operands)
            if branch.opcode.startswith("BRA") and target:
                span = range(int(target[0], 16), branch.address)
                if span:
                    yield [i for i in self.instructions if i.address in span]


def vector_loads_before_a_wait(instructions):
    """How many 128-bit loads are issued before the first wait for any load or for other warps."""
    issued, pending = 0, set()
    for instruction in instructions:
        if instruction.waits_for & pending or instruction.opcode.startswith("BAR"):
            break
        if instruction.opcode.startswith("LDG"):
            pending |= instruction.marks
            issued += instruction.opcode.startswith("LDG.E.128")
    return issued


def cuobjdump(*arguments):
    environment = {**os.environ, "PATH": os.pathsep.join([str(TOOLS), *os.get_exec_path()])}
    return subprocess.check_output(["cuobjdump", *arguments], text=True, env=environment)


def kernels(binary, architecture):
    usage = cuobjdump("--dump-resource-usage", "--gpu-architecture", architecture, binary)
    resources = {
        symbol: {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", line)}
        for symbol, line in re.findall(r"Function (\S+):\n(.*)", usage)
    }
    listing = cuobjdump("--dump-sass", "--gpu-architecture", architecture, binary)
    _, *sections = re.split(r"Function : (\S+)", listing)
    symbols, bodies = sections[::2], sections[1::2]
    names = subprocess.check_output(["c++filt", *symbols], text=True).splitlines()
    return [
        Kernel(_shorten(name), resources[symbol], _instructions(body))
        for name, symbol, body in zip(names, symbols, bodies, strict=True)
    ]


def _shorten(name):
    short = re.sub(r"^void |complexnorm::(cuda::)?", "", name)
    return re.sub(r"\((?!RowKind).*", "", short)


def _instructions(body):
    """Each has two lines, which end in the low and the high 64 bits of its encoding."""
    text = r"/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?([\w.]+)\s*(.*?)\s*;"
    rows = re.findall(text + r".*\n\s*/\* (0x[0-9a-f]{16}) \*/", body)
    return [
        Instruction(int(address, 16), opcode, operands, *_scoreboards(int(high, 16)))
        for address, opcode, operands, high in rows
    ]


def _scoreboards(high):
    marked, waited = high >> 46 & 0b111, high >> 52 & 0b111111
    return {marked} - {0b111}, {board for board in range(6) if waited >> board & 1}
