"""Turns the bytecode of Python 3.11 into a list of instructions that can be edited, and back into a code object.

In the list, jumps and exception handlers refer to instructions and not to offsets, so instructions can be inserted
anywhere. Offsets here count *code units* of two bytes. CPython describes the formats of the two tables in
`Objects/locations.md` and `Objects/exception_handling_notes.txt`.
"""

from __future__ import annotations

import dis
from itertools import groupby
from types import CodeType
from typing import Any, NamedTuple

_BYTES_PER_UNIT = 2
_MAX_UNITS_PER_LOCATION = 8
_LONG_LOCATION = 14
_NO_LOCATION = 15
# Both tables hold integers in groups of six bits.
_MORE_GROUPS_FOLLOW = 0x40
_START_OF_ENTRY = 0x80


class Instruction:
    def __init__(self, name: str, argument: int = 0, positions: Any = None, num_caches: int = 0) -> None:
        self.name = name
        self.argument = argument
        self.positions = positions
        """The place in the source, as a `dis.Positions`."""
        self.num_caches = num_caches
        """The number of code units that the interpreter reserves after this kind of instruction."""
        self.target: Instruction | None = None
        """Where the instruction jumps to, if it is a jump."""
        self.handler: Handler | None = None
        """Where an exception that the instruction raises goes, unless it leaves the frame."""

    @property
    def line(self) -> int | None:
        """None for an instruction that the compiler added, for which Python reports no line."""
        return self.positions.lineno if self.positions else None


class Handler(NamedTuple):
    target: Instruction
    stack_depth: int
    pushes_offset: bool
    """Whether the offset of the instruction that raised is pushed below the exception."""


def disassemble(code: CodeType) -> list[Instruction]:
    originals = list(dis.get_instructions(code))
    end_offsets = [original.offset for original in originals[1:]] + [len(code.co_code)]
    instructions = []
    at_byte: dict[int, Instruction] = {}
    jumps = []
    start = 0  # an instruction starts at its first EXTENDED_ARG prefix
    for original, end in zip(originals, end_offsets):
        if original.opname == "EXTENDED_ARG":
            continue
        num_caches = (end - original.offset) // _BYTES_PER_UNIT - 1
        instruction = Instruction(original.opname, original.arg or 0, original.positions, num_caches)
        instructions.append(instruction)
        at_byte[start] = instruction
        start = end
        if original.opcode in dis.hasjrel:
            jumps.append((instruction, original.argval))

    for instruction, target_offset in jumps:
        instruction.target = at_byte[target_offset]
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        handler = Handler(at_byte[entry.target], entry.depth, entry.lasti)
        for offset in range(entry.start, entry.end, _BYTES_PER_UNIT):
            if offset in at_byte:
                at_byte[offset].handler = handler
    return instructions


def assemble(instructions: list[Instruction], template: CodeType, **other_fields: Any) -> CodeType:
    """Return `template` with these instructions, and with `other_fields` replaced. No jump may change its direction."""
    offsets = _resolve_jumps(instructions)
    bytecode = bytearray()
    for instruction in instructions:
        *prefixes, last_byte = instruction.argument.to_bytes(_num_argument_bytes(instruction), "big")
        for prefix in prefixes:
            bytecode += bytes([dis.EXTENDED_ARG, prefix])
        bytecode += bytes([dis.opmap[instruction.name], last_byte])
        bytecode += bytes(instruction.num_caches * _BYTES_PER_UNIT)
    return template.replace(
        co_code=bytes(bytecode),
        co_linetable=_location_table(instructions, template.co_firstlineno),
        co_exceptiontable=_exception_table(instructions, offsets),
        **other_fields,
    )


def _num_argument_bytes(instruction: Instruction) -> int:
    return max(1, (instruction.argument.bit_length() + 7) // 8)


def _num_units(instruction: Instruction) -> int:
    return _num_argument_bytes(instruction) + instruction.num_caches


def _resolve_jumps(instructions: list[Instruction]) -> dict[Instruction, int]:
    """Set the argument of each jump to its distance, and return the offset of each instruction.

    A longer distance may need a longer instruction, which moves the ones after it, so this repeats until none grows.
    """
    for instruction in instructions:
        if instruction.target:
            instruction.argument = 0
    while True:
        offsets = {}
        offset = 0
        for instruction in instructions:
            offsets[instruction] = offset
            offset += _num_units(instruction)
        has_grown = False
        for instruction in instructions:
            if instruction.target:
                old_size = _num_units(instruction)
                instruction.argument = abs(offsets[instruction.target] - (offsets[instruction] + old_size))
                has_grown = has_grown or _num_units(instruction) != old_size
        if not has_grown:
            return offsets


def _location_table(instructions: list[Instruction], first_line: int) -> bytes:
    table = bytearray()
    previous_line = first_line
    for positions, run in groupby(instructions, key=lambda instruction: instruction.positions):
        units_left = sum(map(_num_units, run))
        while units_left:
            units = min(units_left, _MAX_UNITS_PER_LOCATION)
            units_left -= units
            if positions is None or positions.lineno is None:
                table.append(_START_OF_ENTRY | _NO_LOCATION << 3 | units - 1)
                continue
            table.append(_START_OF_ENTRY | _LONG_LOCATION << 3 | units - 1)
            line_delta = positions.lineno - previous_line
            previous_line = positions.lineno
            numbers = [abs(line_delta) << 1 | (line_delta < 0), positions.end_lineno - positions.lineno]
            for column in (positions.col_offset, positions.end_col_offset):
                numbers.append(0 if column is None else column + 1)
            for number in numbers:
                table += _encode_groups(_six_bit_groups(number))
    return bytes(table)


def _exception_table(instructions: list[Instruction], offsets: dict[Instruction, int]) -> bytes:
    table = bytearray()
    for handler, group in groupby(instructions, key=lambda instruction: instruction.handler):
        if handler is None:
            continue
        covered = list(group)
        depth_and_flag = handler.stack_depth << 1 | handler.pushes_offset
        entry = bytearray()
        for number in (offsets[covered[0]], sum(map(_num_units, covered)), offsets[handler.target], depth_and_flag):
            entry += _encode_groups(_six_bit_groups(number)[::-1])  # this table has the highest group first
        entry[0] |= _START_OF_ENTRY
        table += entry
    return bytes(table)


def _six_bit_groups(number: int) -> list[int]:
    """Split a number into groups of six bits, with the lowest first."""
    return [number >> shift & 0x3F for shift in range(0, max(1, number.bit_length()), 6)]


def _encode_groups(groups: list[int]) -> bytes:
    return bytes([group | _MORE_GROUPS_FOLLOW for group in groups[:-1]] + groups[-1:])
