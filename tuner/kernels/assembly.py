"""Figures read from a kernel that Triton has compiled for an AMD GPU."""

import re
from typing import Any, NamedTuple

_BYTE_WIDE_LDS = re.compile(r"ds_(read|write|load|store)_[uib]8")


class Figures(NamedTuple):
    loop: int  # instructions in the innermost loop that multiplies matrices; 0 without one
    byte_wide: int  # instructions, anywhere in the kernel, that move one byte a thread to or from LDS
    lds: int  # bytes
    registers: int  # vector ones, for each thread
    spilled: int  # bytes of memory, for each thread, that hold what its registers cannot


def figures(kernel: Any) -> Figures:
    text: str = kernel.asm["amdgcn"]
    operations, loops = _parse(text)
    products = [loop for loop in loops if any(operation.startswith("v_mfma") for operation in loop)]
    return Figures(
        loop=min(map(len, products), default=0),
        byte_wide=sum(bool(_BYTE_WIDE_LDS.match(operation)) for operation in operations),
        lds=kernel.metadata.shared,
        registers=_metadata(text, "vgpr_count"),
        spilled=_metadata(text, "private_segment_fixed_size"),
    )


def _parse(text: str) -> tuple[list[str], list[list[str]]]:
    """Returns the names of all instructions, and of those in each loop, to which LLVM's comments assign every block."""
    operations: list[str] = []
    loops: dict[str, list[str]] = {}
    block, loop = "", None
    for line in text.splitlines():
        if start := re.match(r"\.L(BB\d+_\d+):|; %bb\.\d+:", line):
            block, loop = start[1], None
        if "Inner Loop Header" in line:
            loop = block
        elif member := re.search(r"in Loop: Header=(BB\d+_\d+)", line):
            loop = member[1]
        elif instruction := re.match(r"\t([a-z]\w+)", line):
            operations.append(instruction[1])
            if loop:
                loops.setdefault(loop, []).append(instruction[1])
    inner = re.findall(r"\.L(BB\d+_\d+):[^\t]*Inner Loop Header", text)
    return operations, [loops[header] for header in inner]


def _metadata(text: str, name: str) -> int:
    return int(re.findall(rf"\.{name}:\s+(\d+)", text)[0])
