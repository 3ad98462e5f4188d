"""The pass that sets apart the steps that depend on frozen weights alone, so that they run once."""

from dataclasses import replace

from jitlab.kernels import internals
from jitlab.kernels.ir.program import EagerCall, LoopProgram, Nest, Step
from jitlab.kernels.ir.sizes import Polynomial, Size, symbols
from jitlab.kernels.ir.values import Buffer, Value, View, leaves, memory_of, values_in


def freeze(program: LoopProgram) -> LoopProgram:
    if not (once := folded_steps(program)):
        return program
    steps = sorted(program.steps, key=lambda step: step not in once)
    return replace(program, steps=steps, folded=len(once))


def folded_steps(program: LoopProgram) -> set[Step]:
    """The steps that will run once. The passes before this one keep them apart from the rest."""
    if not program.weights:
        return set()
    varying = _changing(program) | ({*program.inputs, *program.constants} - frozen_values(program))
    once = set(filter(_is_foldable, program.steps))
    # A buffer varies if any of its writers does, so a second look may find more.
    while True:
        before = len(varying)
        for step in program.steps:
            if step not in once or not varying.isdisjoint([*step.reads, *step.writes]):
                once.discard(step)
                varying.update(step.writes)
        if len(varying) == before:
            return once


def frozen_values(program: LoopProgram) -> set[Value]:
    """The weights that the program leaves as they are, and all that it has folded from them."""
    weights = {value for value in program.inputs if value.name in program.weights}
    written = {value for step in program.steps for value in step.writes}
    return (weights - _changing(program) - written) | set(program.kept)


def _changing(program: LoopProgram) -> set[Value]:
    # The caller may change a result, so each call must make its own.
    changing = set(values_in(program.outputs))
    for step in program.steps:
        if isinstance(step, EagerCall) and internals.mutates(step.node.target):
            changing.update(step.reads)
    return {memory for value in changing for memory in memory_of(value)}


def _is_foldable(step: Step) -> bool:
    """Whether a step gives the same result, in memory of its own, whenever its operands are."""
    tensors = [value.whole for value in step.writes if isinstance(value, Buffer)]
    if isinstance(step, EagerCall):
        operands = list(leaves((step.args, step.kwargs)))
        tensors += [x for x in operands if isinstance(x, View)]
        numbers: list[Size] = [x for x in operands if isinstance(x, Polynomial)]
        is_aten = getattr(step.node.target, "namespace", "") == "aten"
        is_pure = is_aten and not step.node.is_impure() and not step.result.aliases
    else:
        assert isinstance(step, Nest)
        numbers, is_pure = list(step.sizes), not step.in_place
    numbers += [size for x in tensors for size in (*x.shape, *x.strides, x.offset)]
    return is_pure and not symbols(numbers)
