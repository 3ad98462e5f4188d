"""The pass that joins neighbouring C kernels into runs, each of which is one call from Python."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch

from jitlab.kernels.ir.lifetimes import Lifetimes
from jitlab.kernels.ir.program import Home, LoopProgram, Nest, Run, Step
from jitlab.kernels.ir.sizes import Size, at_most, exact_quotient, example
from jitlab.kernels.ir.values import Buffer
from jitlab.kernels.passes.plan_buffers import plan_buffers

# A run holds all its memory from start to end. It may raise the peak by the larger of these.
_EXTRA_SHARE, _EXTRA_NBYTES = 0.05, 1 << 14


def join_runs(program: LoopProgram) -> LoopProgram:
    def in_c(place: int) -> bool:
        step = program.steps[place]
        return isinstance(step, Nest) and place >= program.folded and program.options.in_c(step)

    lives = Lifetimes(program)
    steps: list[Step] = []
    for joinable, group in itertools.groupby(range(len(program.steps)), in_c):
        places = list(group)
        span = range(places[0], places[-1] + 1)
        steps += _joined(program, span, lives) if joinable else (program.steps[p] for p in span)
    if len(steps) == len(program.steps):
        return program
    return replace(program, joined=plan_buffers(replace(program, steps=steps)))


def _joined(program: LoopProgram, span: range, lives: Lifetimes) -> Iterator[Step]:
    """One run, or several if that would take too much memory. Freezing trades memory for time."""
    nests = [step for step in program.steps[span.start : span.stop] if isinstance(step, Nest)]
    if len(nests) == 1:
        yield nests[0]
        return
    run = _run(nests, span, lives)
    if program.weights:
        yield replace(run, keeps_arena=True)
        return
    outside = (b for b in lives.nbytes if b not in run.homes and _overlap(lives.of[b], span))
    nbytes = example(run.arena.numel) + sum(lives.nbytes[buffer] for buffer in outside)
    if nbytes <= lives.peak + max(_EXTRA_SHARE * lives.peak, _EXTRA_NBYTES):
        yield run
        return
    # The cut falls where little is alive, and near the middle so that few more cuts follow.
    margin = len(span) // 4
    middle = span[margin + 1 : len(span) - margin]
    cut = min(middle, key=lambda place: lives.needed[place - 1] + lives.needed[place])
    yield from _joined(program, range(span.start, cut), lives)
    yield from _joined(program, range(cut, span.stop), lives)


def _run(nests: list[Nest], span: range, lives: Lifetimes) -> Run:
    """A run. The buffers that never leave it take the first gap that fits, the largest first."""
    life = lives.of
    written = dict.fromkeys(b for nest in nests for b in nest.writes if life[b][0] in span)
    results = [buffer for buffer in written if life[buffer][-1] not in span]
    passing = [buffer for buffer in written if life[buffer][-1] in span]
    arena = Buffer(f"arena{span.start}", torch.uint8, nests[0].device, (0,), (1,))
    offsets: dict[Buffer, dict[Buffer, Size]] = defaultdict(dict)

    def gap(buffer: Buffer, host: Buffer) -> Size | None:
        near = (other for other in offsets[host] if _overlap(life[other], life[buffer]))
        taken = [(offsets[host][other], offsets[host][other] + _padded(other)) for other in near]
        for start in sorted([0, *(end for _, end in taken)], key=example):
            stop = start + buffer.nbytes
            if all(at_most(stop, low) or at_most(high, start) for low, high in taken):
                return start if host is arena or at_most(stop, host.nbytes) else None
        return arena.numel if host is arena else None

    homes = {}
    for buffer in sorted(passing, key=lambda buffer: -lives.nbytes[buffer]):
        unwritten = (result for result in results if life[buffer].stop <= life[result].start)
        roomy = (result for result in unwritten if lives.nbytes[buffer] <= lives.nbytes[result])
        gaps = ((host, gap(buffer, host)) for host in itertools.chain(roomy, [arena]))
        homes[buffer] = host, start = next(Home(host, at) for host, at in gaps if at is not None)
        offsets[host][buffer], end = start, start + _padded(buffer)
        if host is arena and not at_most(end, arena.numel):
            arena.shape = (end if at_most(arena.numel, end) else arena.numel + _padded(buffer),)
    return Run(nests, arena, homes)


def _overlap(one: range, other: range) -> bool:
    return one.start < other.stop and other.start < one.stop


def _padded(buffer: Buffer) -> Size:
    """A buffer's bytes, and enough more for the next one to be aligned."""
    size = buffer.nbytes
    if isinstance(size, int):
        return -(-size // 64) * 64
    return size if exact_quotient(size, 8) else (buffer.last_address + 1) * 8
