"""The pass that merges nests that share data, so that the data stays in registers or cache."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from jitlab.kernels import internals
from jitlab.kernels.ir.forms import once_per_form
from jitlab.kernels.ir.program import EagerCall, LoopProgram, Nest, Step
from jitlab.kernels.ir.sizes import example
from jitlab.kernels.ir.values import Buffer, Value, memory_of, values_in
from jitlab.kernels.passes.freeze import folded_steps
from jitlab.kernels.passes.inline import prune
from jitlab.kernels.passes.merge_nests import Refusal, merge

_REACH = 48
"""How many steps back a nest looks for a partner. Merging further keeps buffers alive for long."""


@dataclass(eq=False)
class _Group:
    """Steps that have become one. Sets of steps are bit masks of their places in the program."""

    step: Step
    members: int
    ancestors: int
    runs_once: bool


def fuse(program: LoopProgram) -> LoopProgram:
    sum_across_rows = all(map(program.options.in_c, program.nests))

    @once_per_form
    def merged(first: Nest, second: Nest) -> Nest | str:
        try:
            return merge(first, second, sum_across_rows)
        except Refusal as refusal:
            return str(refusal)

    groups: list[_Group] = []
    refusals: dict[Value, str] = {}
    folded = folded_steps(program)
    for place, (step, needs) in enumerate(zip(program.steps, _needs(program), strict=True)):
        group = _Group(step, 1 << place, 0, step in folded)
        for earlier in groups:
            if earlier.members & needs:
                group.ancestors |= earlier.members | earlier.ancestors
        groups.append(group)
        while _grow(group, groups, refusals, merged):
            pass
    return _with_notes(prune(replace(program, steps=list(_in_order(groups)))), refusals)


def _needs(program: LoopProgram) -> Iterator[int]:
    """For each step, the set of steps that must run before it."""
    writers: dict[Value, int] = defaultdict(int)
    readers: dict[Value, int] = defaultdict(int)
    barrier = last_effect = 0
    for place, step in enumerate(program.steps):
        bit, needs = 1 << place, barrier
        for value in step.reads:
            needs |= writers[value]
            for memory in memory_of(value):
                readers[memory] |= bit
        for value in step.writes:
            needs |= readers[value]
            writers[value] |= bit
        if isinstance(step, EagerCall):
            if internals.mutates(step.node.target):
                needs, barrier = bit - 1, bit
            elif step.node.is_impure() or not internals.is_operator(step.node.target):
                needs, last_effect = needs | last_effect, bit  # random numbers keep their order
        yield needs & ~bit


def _grow(
    group: _Group,
    groups: list[_Group],
    refusals: dict[Value, str],
    merged: Callable[[Nest, Nest], Nest | str],
) -> bool:
    """Merge one other group into `group`, if any can be. `merged` gives a nest, or a refusal."""
    nest = group.step
    if not isinstance(nest, Nest):
        return False
    partners = [
        (saved, other, other.step)
        for other in reversed(groups[-_REACH:])
        if other is not group
        and isinstance(other.step, Nest)
        and (saved := _shared(other.step, nest))
    ]
    for _, other, partner in sorted(partners, key=lambda entry: -entry[0]):
        if between := _between(other, group, groups) or _between(group, other, groups):
            outcome: Nest | str = f"{between.step.nodes[-1].name} has to run in between"
        elif other.runs_once != group.runs_once:
            outcome = "what depends on frozen weights alone is worked out once"
        else:
            outcome = partner.apart or nest.apart or merged(partner, nest)
        if isinstance(outcome, str):
            for value in set(partner.writes) & set(nest.reads):
                refusals.setdefault(value, outcome)
            continue
        group.step = outcome
        groups.remove(other)
        group.members |= other.members
        group.ancestors = (group.ancestors | other.ancestors) & ~group.members
        for later in groups:
            if later.ancestors & group.members:
                later.ancestors |= group.members | group.ancestors
        return True
    return False


def _shared(a: Nest, b: Nest) -> int:
    """A score for merging: the elements that both touch, with results counting double."""
    score = 0
    for value in {*a.reads, *a.writes}.intersection((*b.reads, *b.writes)):
        if isinstance(value, Buffer):
            numel = example(value.numel)
            if value in a.writes or value in b.writes:
                score += 2 * numel
            elif 4 * numel >= min(a.iterations, b.iterations) or (a.dots and b.dots):
                score += numel
    return score


def _between(first: _Group, last: _Group, groups: list[_Group]) -> _Group | None:
    for group in groups:
        if group.ancestors & first.members and last.ancestors & group.members:
            return group
    return None


def _in_order(groups: list[_Group]) -> Iterator[Step]:
    """Each group after its ancestors, and otherwise where its last step stood."""
    waiting = [(group.members.bit_length(), group) for group in groups]
    heapq.heapify(waiting)
    done = 0
    while waiting:
        blocked = []
        while (entry := heapq.heappop(waiting))[1].ancestors & ~done:
            blocked.append(entry)
        done |= entry[1].members
        yield entry[1].step
        for entry in blocked:
            heapq.heappush(waiting, entry)


def _with_notes(program: LoopProgram, refusals: dict[Value, str]) -> LoopProgram:
    """The program with a note on each nest that says why its results go to memory."""
    readers: dict[Value, list[Step]] = defaultdict(list)
    for step in program.steps:
        for value in step.reads:
            readers[value].append(step)
    outputs = set(values_in(program.outputs))

    def noted(nest: Nest) -> list[Step]:
        reasons = []
        for value in nest.writes:
            if value in program.inputs:
                reasons.append("it updates an input in place")
                continue
            if value in outputs:
                reasons.append("the graph returns its result")
            for reader in readers[value]:
                name = reader.nodes[-1].name
                if isinstance(reader, EagerCall):
                    reasons.append(f"{name} runs in ATen and needs its result in memory")
                else:
                    why = refusals.get(value, "it comes too much later")
                    reasons.append(f"the kernel for {name} reads its result, but {why}")
        return [replace(nest, note=f"Fusion stops here: {'; '.join(dict.fromkeys(reasons))}.")]

    return program.map_nests(noted)
