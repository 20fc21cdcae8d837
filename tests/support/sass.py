"""Checks of Hopper's machine code for assemblers' faults that results show only now and then."""

import re
import subprocess
from tempfile import NamedTemporaryFile

import triton

_INSTRUCTION = re.compile(r"\*/\s+(?:@!?U?P\d+ )?([A-Z][\w.]*) ?([^;]*);")
_WRITE_NOTHING = ("ST", "LDGSTS", "RED", "BAR", "BRA", "WARPSYNC")


def disassemble(kernel):
    with NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def overwritten_operands(sass):
    """The instructions that write a register while an asynchronous matmul may still read it."""
    lines, faults = sass.splitlines(), []
    labels = {line[:-1]: index for index, line in enumerate(lines) if line.startswith(".L_")}
    groups, unclosed, repeated, index = [], set(), set(), 0
    while index < len(lines):
        found, index = _INSTRUCTION.search(lines[index]), index + 1
        if not found:
            continue
        name, operands = found[1], found[2].strip().split(", ")
        if "GMMA" in name:
            unclosed |= _registers(operands[1], 4)
            if "gsb0" in operands:
                groups, unclosed = [*groups, unclosed], set()
        elif name.startswith("WARPGROUP.DEPBAR"):
            groups = groups[max(0, len(groups) - int(operands[1], 16)) :]
        elif name == "BRA":  # each loop is gone through twice
            target = labels[re.search(r"\.L_\w+", found[2])[0]]
            if target < index and index not in repeated:
                repeated.add(index)
                index = target
        elif not name.startswith(_WRITE_NOTHING) and _written(name, operands) & unclosed.union(
            *groups
        ):
            faults.append(found[0])
    return faults


def unset_descriptors(sass):
    """The instructions that add to a uniform register which nothing has written yet.

    CUDA 12.8 leaves out a matmul's descriptor if another of a different layout has its address.
    """
    written, faults = set(), []
    for found in _INSTRUCTION.finditer(sass):
        name, numbers = found[1], [int(each) for each in re.findall(r"\bUR(\d+)", found[2])]
        if name.startswith("UIADD3") and not written.issuperset(numbers[1:]):
            faults.append(found[0])
        if numbers and re.match(r"(U?P\w+, )?UR", found[2]):
            written.update(range(numbers[0], numbers[0] + _width(name)))
    return faults


def _written(name, operands):
    if name.startswith("LDSM"):
        return _registers(operands[0], int(name[-1]) if name[-1] in "24" else 1)
    return _registers(operands[0], _width(name))


def _width(name):
    return 4 if ".128" in name else 2 if re.search(r"\.64|WIDE|CS2U?R", name) else 1


def _registers(operand, count):
    first = re.fullmatch(r"R(\d+)", operand)
    return {int(first[1]) + step for step in range(count)} if first else set()
