"""The body of a C kernel: its sweeps, and how each adds things up."""

import functools

import torch

from jitlab.kernels.emit.c.loops import Loops, Scratch, times
from jitlab.kernels.emit.c.values import CFunction, in_register
from jitlab.kernels.ir.expr import REDUCTIONS, Expr, identity
from jitlab.kernels.ir.index import flatten, volume
from jitlab.kernels.ir.program import Schedule, Store, Sweep
from jitlab.kernels.ir.sizes import at_most

_BLOCK = 16
"""Terms that a lane adds up plainly. The sums of such blocks are added with compensation."""


class SweepWriter:
    def __init__(self, schedule: Schedule, body: CFunction, scratch: Scratch) -> None:
        self.schedule = schedule
        self.nest = schedule.nest
        self.body = body
        self.scratch = scratch
        self.loops = Loops(schedule, body, scratch)
        reductions = (r for sweep in schedule.sweeps for r in sweep.reductions)
        self.names = {r: f"{r.op}{number}" for number, r in enumerate(reductions)}
        self.across: dict[Store, tuple[str, str]] = {}
        """For each sum across rows, its array and how many slots that has."""

    def write(self) -> None:
        for store in self.nest.stores:
            if store.across:
                slots = self.scratch.elements if store.index.axes else "1"
                self.across[store] = self._sum_array(store.value, slots), slots
        with self.loops.tasks():
            for sweep in self.schedule.sweeps:
                if not sweep.results:
                    continue
                if self.schedule.in_strips:
                    self._down_a_strip(sweep)
                elif sweep.per_element:
                    self._along_a_row(sweep)
                else:
                    self._compute(sweep, {}, {})
            if self.across:
                with self.body.block(f"if (task % {_BLOCK} == {_BLOCK - 1})"):
                    for store, (sums, slots) in self.across.items():
                        self._call("flush", store.value, sums, slots)
        self.loops.kept.clear()
        for store, (sums, slots) in self.across.items():
            self._finish_across(store, sums, slots)

    def _along_a_row(self, sweep: Sweep) -> None:
        """Write a sweep in which each lane reduces its own elements, and then lanes combine."""
        body, loops, names = self.body, self.loops, self.names
        *others, vector = self.nest.inner
        step = _BLOCK * sweep.ways * self.schedule.lanes
        short = not others and isinstance(vector.extent, int) and vector.extent <= step
        blocked = [r for r in sweep.reductions if _is_float_sum(r) and not short]
        turns = {r: [f"{names[r]}_{way}" for way in range(sweep.ways)] for r in sweep.reductions}
        for r in sweep.reductions:
            if r in blocked:
                self._declare(r, names[r], f"{names[r]}_lost")
            else:
                turns[r][0] = names[r]
                self._declare(r, *turns[r])
        keeps = self._keep_arrays(sweep)
        compute = functools.partial(self._compute, sweep, turns, keeps)

        with loops.over(others), loops.range_of(vector) as (start, end):
            if not blocked:
                loops.vectors(start, end, compute, sweep.ways)
            else:
                with body.block(f"for (i64 block = {start}; block < {end}; block += {step})"):
                    for r in blocked:
                        self._declare(r, *turns[r])
                    body.line(f"i64 stop = min(block + {step}, {end});")
                    loops.vectors("block", "stop", compute, sweep.ways)
                    for r in blocked:
                        totals = f"&{names[r]}, &{names[r]}_lost"
                        self._call("accumulate", r, totals, self._combined(r, *turns[r]))

        loops.kept |= keeps
        for r in sweep.reductions:
            lanes = names[r] if r in blocked else self._combined(r, *turns[r])
            if self.schedule.shared:
                slot = self.scratch.array("partial", r.dtype, "1")
                body.line(f"*{slot} = {lanes};")
                self._call(f"team_{r.op}", r, "team", slot, "1")
                lanes = f"*{slot}"
            body.line(f"{names[r]} = {r.op}_{body.type(r.dtype)}({lanes});")
            body.bind(r, names[r])

    def _down_a_strip(self, sweep: Sweep) -> None:
        """Write a sweep that reads memory in order, and builds up its rows' results in arrays."""
        body, loops, slots = self.body, self.loops, self.scratch.steps
        short = at_most(volume(self.nest.inner), 2 * _BLOCK)
        sums = [r for r in sweep.reductions if _is_float_sum(r) and not short]
        arrays = {}
        for r in sweep.reductions:
            if r in sums:
                arrays[r] = self._sum_array(r, slots)
            else:
                arrays[r] = self.scratch.array(r.op, r.dtype, slots)
                self._call("fill", r, arrays[r], slots, body.value(identity(r.op, r.dtype)))
        elements = {r: f"{array}[slot]" for r, array in arrays.items()}
        turns = {r: [element] for r, element in elements.items()}
        keeps = self._keep_arrays(sweep)

        with loops.over(self.nest.inner if sweep.per_element else ()):
            compute = functools.partial(self._compute, sweep, turns, keeps)
            loops.vectors("start", "end", compute, int(slots) if self.scratch.in_registers else 1)
            if sums:
                position = flatten(self.nest.inner).text({})
                with body.block(f"if (({position}) % {_BLOCK} == {_BLOCK - 1})"):
                    for r in sums:
                        self._call("flush", r, arrays[r], slots)

        loops.kept |= keeps | elements
        for r, array in arrays.items():
            if r in sums:
                self._call("finish", r, array, slots)
            if self.schedule.shared:
                self._call(f"team_{r.op}", r, "team", array, slots)

    def _finish_across(self, store: Store, sums: str, slots: str) -> None:
        body = self.body
        self._call("finish", store.value, sums, slots)
        self._call("team_sum", store.value, "team", sums, slots)
        with body.block("if (team->thread == 0)"):
            if not store.index.axes:
                body.line(body.store(store, f"{sums}[0]"))
                return
            *others, vector = self.nest.inner
            total, end = f"{sums}[{self.scratch.element}]", str(vector.extent)
            with self.loops.over(others):
                self.loops.vectors("0", end, lambda: body.line(body.store(store, total)))

    def _compute(self, sweep: Sweep, turns: dict[Expr, list[str]], keeps: dict[Expr, str]) -> None:
        """One iteration of a sweep. Stores come last, as one may overwrite what a load reads."""
        body, shared = self.body, self.schedule.shared
        for read in self.schedule.streamed if turns and not body.in_tail else ():
            body.line(f"stream(&{body.parameters[read.detail]}[{read.index.text({})}]);")
        statements = [f"{slot} = {body.value(expr)};" for expr, slot in keeps.items()]
        for reduction, (first, *rest) in turns.items():
            total = self._with_next_term(reduction, first)
            rotation = f"ROTATE{1 + len(rest)}({', '.join([first, *rest])}, {total});"
            statements.append(rotation if rest else f"{first} = {total};")
        for store in sweep.stores:
            if store.across:
                slot = self.scratch.element if store.index.axes else "0"
                statements.append(f"{self.across[store][0]}[{slot}] += {body.value(store.value)};")
                continue
            once = "if (team->thread == 0) " if shared and not sweep.per_element else ""
            statements.append(once + body.store_value(store))
        for statement in statements:
            body.line(statement)

    def _with_next_term(self, reduction: Expr, total: str) -> str:
        body, (term,), dtype = self.body, reduction.args, reduction.dtype
        if body.in_tail and not self.schedule.in_strips:
            neutral = body.value(identity(reduction.op, dtype))
            masked = f"select_{body.type(dtype)}(tail, {body.value(term)}, {neutral})"
            return self._combined(reduction, total, masked)
        if (reduction.op, term.op, dtype) == ("sum", "mul", torch.float32) and not body.has(term):
            return f"fma_{body.type(dtype)}({', '.join(map(body.value, term.args))}, {total})"
        return self._combined(reduction, total, body.value(term))

    def _combined(self, reduction: Expr, *values: str) -> str:
        combine = functools.partial(self.body.combine, REDUCTIONS[reduction.op], reduction.dtype)
        return functools.reduce(combine, values)

    def _declare(self, reduction: Expr, first: str, *rest: str) -> None:
        start = self.body.value(identity(reduction.op, reduction.dtype))
        copies = "".join(f", {name} = {first}" for name in rest)
        self.body.line(f"{self.body.type(reduction.dtype)} {first} = {start}{copies};")

    def _keep_arrays(self, sweep: Sweep) -> dict[Expr, str]:
        array, scratch = self.scratch.array, self.scratch
        slots = scratch.elements if sweep.per_element else scratch.steps
        slot = scratch.element if sweep.per_element else "slot"
        return {e: f"{array('kept', in_register(e.dtype), slots)}[{slot}]" for e in sweep.keeps}

    def _sum_array(self, like: Expr, slots: str) -> str:
        """A zeroed array of the current block's sums, the totals, and their rounding errors."""
        array = self.scratch.array("sums", like.dtype, times(3, slots))
        zero = self.body.value(identity("sum", like.dtype))
        self._call("fill", like, array, times(3, slots), zero)
        return array

    def _call(self, helper: str, like: Expr, *arguments: str) -> None:
        self.body.line(f"{helper}_{self.body.type(like.dtype)}({', '.join(arguments)});")


def _is_float_sum(reduction: Expr) -> bool:
    return reduction.op == "sum" and reduction.dtype.is_floating_point
