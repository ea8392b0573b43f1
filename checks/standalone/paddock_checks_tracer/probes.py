"""Observes arcs on Python 3.11, which has no `sys.monitoring`, by adding probes to the bytecode of changed functions.

A trace function is called whenever the next instruction is on another line. So every edge of the control-flow graph
that leads to another line is an arc, and gets a *probe*: four instructions that evaluate `traced_file[start, end]`.

The probes of all edges into an instruction lie directly before it, so that no jump changes its direction:

    previous instruction
    probe of the edge from the previous instruction; jump to TARGET
    probe of a jump to TARGET;                       jump to TARGET     <- that jump now leads here
    probe of an exception that TARGET handles;       jump to TARGET     <- the exception table now leads here
    TARGET

An exception that leaves the frame is an arc too. It gets a handler at the end of the code, with a probe and a re-raise.
"""

from __future__ import annotations

from collections import defaultdict
from types import CodeType
from typing import Any

from .assembler import Handler, Instruction, assemble, disassemble
from .recording import TracedFile

_UNCONDITIONAL_JUMPS = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_RAISES = {"RAISE_VARARGS", "RERAISE"}
_NEVER_FALL_THROUGH = {"RETURN_VALUE", *_RAISES, *_UNCONDITIONAL_JUMPS}
_CACHES_OF_BINARY_SUBSCR = 4
_EXTRA_STACK_SIZE = 4  # two values for a probe, above an exception and the offset at which it was raised


class CannotAddProbes(Exception):
    """The next line after some instruction cannot be known before the code runs. This happens with `except*`."""


def with_probes(code: CodeType, traced_file: TracedFile) -> CodeType:
    """Return `code` with probes in itself and in its nested code objects, wherever they hold a traced line."""
    constants = []
    for constant in code.co_consts:
        constants.append(with_probes(constant, traced_file) if isinstance(constant, CodeType) else constant)
    if traced_file.is_traced(code):
        return _ProbeInserter(code, constants, traced_file).rewrite()
    return code.replace(co_consts=tuple(constants))


class _ProbeInserter:
    def __init__(self, code: CodeType, constants: list[Any], traced_file: TracedFile) -> None:
        self._code = code
        self._constants = [*constants, traced_file]
        self._traced_file_index = len(constants)
        self._boundary = -code.co_firstlineno  # in an arc, this stands for the entry and for the exit

        self._instructions = disassemble(code)
        self._following = dict(zip(self._instructions, self._instructions[1:]))
        # The original handlers and targets, which stay the same while the instructions' own are redirected.
        self._handlers = {instruction: instruction.handler for instruction in self._instructions}
        self._targets = {instruction: instruction.target for instruction in self._instructions}

        self._inserted_after: dict[Instruction, list[Instruction]] = defaultdict(list)
        self._inserted_before: dict[Instruction, list[Instruction]] = defaultdict(list)
        self._exit_handlers: list[Instruction] = []
        self._handlers_with_probe: dict[tuple[int, Handler | None], Handler] = {}

    def rewrite(self) -> CodeType:
        # Python reports no lines up to the first RESUME, which is the entry.
        names = [instruction.name for instruction in self._instructions]
        entry, *body = self._instructions[names.index("RESUME") :]
        self._probe_fall_through(entry, self._boundary)
        for instruction in body:
            if instruction.line is not None:
                self._probe_jump(instruction, instruction.line)
                self._probe_exception(instruction, instruction.line)
                self._probe_fall_through(instruction, instruction.line)
        return assemble(
            self._lay_out(),
            self._code,
            co_consts=tuple(self._constants),
            co_stacksize=self._code.co_stacksize + _EXTRA_STACK_SIZE,
        )

    def _probe_fall_through(self, instruction: Instruction, line: int) -> None:
        if instruction.name == "RETURN_VALUE":
            # Jumps may lead to this instruction, so it stays in place as a NOP, and a new one follows the probe.
            instruction.name = "NOP"
            new_return = Instruction("RETURN_VALUE", positions=instruction.positions)
            self._inserted_after[instruction] = [*self._probe((line, self._boundary), instruction), new_return]
        elif instruction.name not in _NEVER_FALL_THROUGH:
            following = self._following[instruction]
            next_line = self._next_line(following)
            if next_line != line:
                self._inserted_after[instruction] = self._probe((line, next_line), following)

    def _probe_jump(self, instruction: Instruction, line: int) -> None:
        target = instruction.target
        if target is None:
            return
        next_line = self._next_line(target)
        probe = self._probe((line, next_line), target) if next_line != line else []
        if instruction.name == "SEND":
            # `generator.throw` expects SEND's target directly after the loop of an `await`, so nothing may precede it.
            detour = [*probe, _jump_to(target)]
            self._inserted_before[target][:0] = detour
            instruction.target = detour[0]
        elif probe:
            self._inserted_before[target] += [*probe, _jump_to(target)]
            instruction.target = probe[0]

    def _probe_exception(self, instruction: Instruction, line: int) -> None:
        handler = instruction.handler
        next_line = self._next_line(handler.target) if handler else self._boundary
        # coverage.py records no exit for a generator that is closed while it is suspended.
        if next_line == line or (instruction.name == "YIELD_VALUE" and next_line == self._boundary):
            return
        if (line, handler) not in self._handlers_with_probe:
            self._handlers_with_probe[line, handler] = self._handler_with_probe((line, next_line), handler)
        instruction.handler = self._handlers_with_probe[line, handler]

    def _handler_with_probe(self, arc: tuple[int, int], handler: Handler | None) -> Handler:
        if handler is None:
            re_raise = Instruction("RERAISE", 1)  # the argument restores the frame's offset, and so its line number
            probe = self._probe(arc, re_raise)
            self._exit_handlers += [*probe, re_raise]
            return Handler(probe[0], stack_depth=0, pushes_offset=True)
        probe = self._probe(arc, handler.target)
        for instruction in probe:
            instruction.handler = handler  # if the probe fails, as at the recursion limit, the handler still runs
        self._inserted_before[handler.target] += [*probe, _jump_to(handler.target)]
        return handler._replace(target=probe[0])

    def _probe(self, arc: tuple[int, int], next_instruction: Instruction) -> list[Instruction]:
        """Return a probe that looks like a part of `next_instruction`, so that a debugger sees the usual lines."""
        self._constants.append(arc)
        probe = [
            Instruction("LOAD_CONST", self._traced_file_index),
            Instruction("LOAD_CONST", len(self._constants) - 1),
            Instruction("BINARY_SUBSCR", num_caches=_CACHES_OF_BINARY_SUBSCR),
            Instruction("POP_TOP"),
        ]
        for instruction in probe:
            instruction.positions = next_instruction.positions
            instruction.handler = self._handlers.get(next_instruction)
        return probe

    def _next_line(self, instruction: Instruction) -> int:
        """Return the first line that Python reports if it continues at `instruction`, or the exit if there is none."""
        for _ in self._instructions:  # this only bounds the search
            target = self._targets[instruction]
            handler = self._handlers[instruction]
            if instruction.line is not None:
                return instruction.line
            if instruction.name == "RETURN_VALUE":
                return self._boundary
            if instruction.name in _RAISES:
                if handler is None:
                    return self._boundary
                instruction = handler.target
            elif target is None:
                instruction = self._following[instruction]
            elif instruction.name in _UNCONDITIONAL_JUMPS:
                instruction = target
            else:
                break
        raise CannotAddProbes

    def _lay_out(self) -> list[Instruction]:
        laid_out: list[Instruction] = []
        for instruction in self._instructions:
            detours = self._inserted_before[instruction]
            if detours and laid_out[-1].name not in _NEVER_FALL_THROUGH:
                laid_out.append(_jump_to(instruction))
            laid_out += [*detours, instruction, *self._inserted_after[instruction]]
        return laid_out + self._exit_handlers


def _jump_to(target: Instruction) -> Instruction:
    jump = Instruction("JUMP_FORWARD", positions=target.positions)
    jump.target = target
    return jump
