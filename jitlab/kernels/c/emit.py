"""Pass 5 on a CPU: a scheduled nest as a C function, which every thread of the team runs."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext

import torch

from jitlab.kernels.c.values import TYPES, Body
from jitlab.kernels.expr import REDUCTIONS, Expr, cost, identity
from jitlab.kernels.index import Axis, flatten, volume
from jitlab.kernels.ir import Buffer, Scalar, Store
from jitlab.kernels.schedule import TILE, Schedule, Sweep
from jitlab.kernels.sizes import Size, exact_quotient
from jitlab.kernels.source import UNNAMED, CLauncher, Generated, Parameters

_BLOCK = 16
"""Terms that a lane adds up plainly. The sums of such blocks are added with compensation."""
_WORK_PER_THREAD = 100_000
"""Elements times instructions. Below this, waking a thread takes longer than it saves."""


def emit(schedule: Schedule) -> Generated:
    nest = schedule.nest
    parameters = Parameters.of(nest)
    kernel = _Kernel(schedule, parameters)
    kernel.write()

    types = {}
    for value, name in parameters.values.items():
        assert isinstance(value, Buffer | Scalar)
        pointer = "const " * (value not in nest.writes) + f"{TYPES[value.dtype]} *"
        types[name] = pointer if isinstance(value, Buffer) else TYPES[value.dtype]
    types |= dict.fromkeys(parameters.sizes, "i64")
    declared = [f"{t}{'restrict' * t.endswith('*')} {name}" for name, t in types.items()]
    function = [
        f"static void {UNNAMED}(",
        ",\n".join(f"    {parameter}" for parameter in ["const Team *team", *declared]) + ")",
        "{",
        *(f"    {line}".rstrip() for line in kernel.arrays + kernel.body.blocks[0]),
        "}\n",
    ]

    members = ["pointer" if kind.endswith("*") else kind for kind in types.values()]
    unpacked = ", ".join(f"args[{n}].as_{member}" for n, member in enumerate(members))
    sizes = [(n, name) for n, name in enumerate(types) if name in parameters.sizes]
    grain = _WORK_PER_THREAD // (cost(nest.exprs) + 2 * len(nest.accesses)) * schedule.batch + 1
    filled = {
        s.buffer for s in nest.stores if not s.in_place and volume(s.index.axes) == s.buffer.numel
    }
    launcher = [
        f"static void {UNNAMED}_thread(const Team *team, const Argument *args) {{",
        f"    {UNNAMED}(team, {unpacked});",
        "}",
        f"int {UNNAMED}_launch(const Argument *args, int threads) {{",
        *(f"    i64 {name} = args[{n}].as_i64;" for n, name in sizes),
        *(
            f"    prefer_huge_pages(args[{n}].as_pointer, {value.numel * value.dtype.itemsize});"
            for n, value in enumerate(parameters.values)
            if isinstance(value, Buffer) and value in filled
        ),
        f"    threads = clamp({volume(nest.axes)} / {grain}, 1, threads);",
        f"    return launch({UNNAMED}_thread, args, threads, {' + '.join(kernel.scratch) or 0});",
        "}\n",
    ]
    numbers = "".join({"i64": "q", "f64": "d"}.get(member, "") for member in members)
    return Generated(
        "\n".join(function), CLauncher("\n".join(launcher), members.count("pointer"), numbers)
    )


class _Kernel:
    def __init__(self, schedule: Schedule, parameters: Parameters) -> None:
        self.schedule = schedule
        self.nest = schedule.nest
        self.lanes = schedule.lanes
        self.body = Body(parameters.values, schedule.vector, schedule.lanes)
        self.arrays: list[str] = []
        """Declarations of the thread's scratch arrays."""
        self.scratch: list[str] = []
        """Their sizes in bytes."""
        self.kept: dict[Expr, str] = {}
        """Values that are in scratch memory by now, as seen from inside a vector loop."""
        self.sums: dict[Store, str] = {}
        self.reduced = 0

        # Scratch arrays hold whole vectors: `lane_slots` along the vector axis.
        self.lane_slots: Size = 1
        self.lane_slot = "0"
        if (vector := schedule.vector) and schedule.in_strips:
            self.lane_slots = schedule.strip // self.lanes
            self.lane_slot = f"(u64)({vector} - start) / {self.lanes}"
        elif vector:
            self.lane_slot = f"(u64){vector} / {self.lanes}"

    def write(self) -> None:
        body = self.body
        for store in self.nest.stores:
            if store.across:
                self.sums[store] = self._sum_array(store.value.dtype, self._slots_for(store))
        with self._tasks():
            for sweep in self.schedule.sweeps:
                if not sweep.results:
                    continue
                if self.schedule.in_strips:
                    self._sweep_strip(sweep)
                elif sweep.per_element:
                    self._sweep_row(sweep)
                else:
                    self._compute(sweep, {})
            if self.sums:
                with body.block(f"if (task % {_BLOCK} == {_BLOCK - 1})"):
                    for store, name in self.sums.items():
                        body.line(self._call("flush", store.value, name, self._slots_for(store)))
        for store, name in self.sums.items():
            self._finish_across(store, name)

    @contextmanager
    def _tasks(self) -> Iterator[None]:
        """The loop over rows, or over strips of rows."""
        schedule, body = self.schedule, self.body
        outer = self.nest.outer
        # How many points of each axis a task takes.
        widths = dict.fromkeys(outer, 1)
        widths.update(
            dict.fromkeys(
                outer[-2:] if schedule.transposed else outer[-1:], schedule.strip * schedule.batch
            )
        )
        counts = [_ceil(axis.extent, width) for axis, width in widths.items()]
        if schedule.shared:
            header = f"for (i64 task = 0; task < {_times(*counts)}; task++)"
        else:
            body.line(f"Range tasks = share(team, {_times(*counts)}, 1);")
            header = "for (i64 task = tasks.start; task < tasks.end; task++)"
        with body.block(header, *outer):
            for number, (axis, width) in enumerate(widths.items()):
                step = _times(*counts[number + 1 :])
                place = f"{'(u64)' * (len(outer) > 1)}task{f' / {step}' * (step != '1')}"
                place += f" % {counts[number]}" * (number > 0) + f" * {width}" * (width > 1)
                start, end = ("start", "end") if axis == schedule.vector else ("top", "bottom")
                if width == 1:
                    body.line(f"i64 {axis} = {place};")
                elif not schedule.in_strips:  # the last batch may overlap the one before it
                    body.line(f"i64 {axis} = min({place}, {axis.extent - width});")
                elif counts[number] == "1":
                    body.line(f"const i64 {start} = 0, {end} = {axis.extent};")
                else:
                    body.line(
                        f"i64 {start} = {place}, {end} = min({start} + {width}, {axis.extent});"
                    )
            with self._tile() if schedule.transposed else nullcontext():
                yield

    @contextmanager
    def _tile(self) -> Iterator[None]:
        """Turn this task's part of each transposed load, and loop over the tile's rows."""
        body, (row, column) = self.body, self.nest.outer[-2:]
        for read in self.schedule.transposed:
            dtype, kind = read.detail.dtype, body.stored_type(read.detail.dtype)
            tile = self._array("tile", dtype, str(TILE * TILE // self.lanes), kind)
            corner = (
                f"&{body.parameters[read.detail]}[{read.index.text({row: 'top', column: 'start'})}]"
            )
            shape = f"{TILE}, {corner}, {read.index.stride(column)}, bottom - top, end - start"
            body.line(f"transpose_{kind}(({TYPES[dtype]} *){tile}, {shape});")
            slot = f"({row} - top)*{self.lane_slots} + {self.lane_slot}"
            self.kept[read] = body.unpacked(f"{tile}[{slot}]", dtype)
        with body.block(f"for (i64 {row} = top; {row} < bottom; {row}++)", row):
            yield

    def _sweep_row(self, sweep: Sweep) -> None:
        """Along a row: each lane reduces its own elements, and then the lanes are combined."""
        body = self.body
        *others, vector = self.nest.inner
        step = _BLOCK * sweep.ways * self.lanes
        short = not others and isinstance(vector.extent, int) and vector.extent <= step
        names = {reduction: self._name(reduction) for reduction in sweep.reductions}
        long = {r: name for r, name in names.items() if _is_float_sum(r) and not short}
        turns = {
            r: [f"{name}_{way}" for way in range(sweep.ways)]
            if r in long or sweep.ways > 1
            else [name]
            for r, name in names.items()
        }

        def declare(r: Expr, *variables: str) -> None:
            start = body.value(identity(r.op, r.dtype))
            first, *rest = variables
            copies = "".join(f", {variable} = {first}" for variable in rest)
            body.line(f"{body.type(r.dtype)} {first} = {start}{copies};")

        def joined(r: Expr) -> str:
            return functools.reduce(
                functools.partial(body.combine, REDUCTIONS[r.op], r.dtype), turns[r]
            )

        for r, name in names.items():
            declare(r, *([name, f"{name}_lost"] if r in long else dict.fromkeys([name, *turns[r]])))
        keeps = self._keep_arrays(sweep)
        compute = functools.partial(self._compute, sweep, turns, keeps)
        with self._loops(others), self._range(vector, self.lanes) as (start, end):
            if long:
                with body.block(f"for (i64 block = {start}; block < {end}; block += {step})"):
                    for r in long:
                        declare(r, *turns[r])
                    body.line(f"i64 stop = min(block + {step}, {end});")
                    self._vectors("block", "stop", compute, sweep.ways)
                    for r, name in long.items():
                        body.line(
                            self._call("accumulate", r, f"&{name}", f"&{name}_lost", joined(r))
                        )
            else:
                self._vectors(start, end, compute, sweep.ways)

        self.kept |= keeps
        for reduction, name in names.items():
            if sweep.ways > 1 and reduction not in long:
                body.line(f"{name} = {joined(reduction)};")
            if self.schedule.shared:
                slot = self._array("partial", reduction.dtype, "1")
                body.line(f"*{slot} = {name};")
                body.line(self._call(f"team_{reduction.op}", reduction, "team", slot, "1"))
                body.line(f"{name} = *{slot};")
            body.line(f"{name} = {self._call(reduction.op, reduction, name)}")
            body.bind(reduction, name)

    def _sweep_strip(self, sweep: Sweep) -> None:
        """Down a strip of rows: memory is read in order, and the results build up in arrays."""
        body, slots = self.body, str(self.lane_slots)
        arrays = {}
        for r in sweep.reductions:
            if _is_float_sum(r):
                arrays[r] = self._sum_array(r.dtype, slots)
            else:
                arrays[r] = self._array(r.op, r.dtype, slots)
                start = body.value(identity(r.op, r.dtype))
                body.line(self._call("fill", r, arrays[r], slots, start))
        sums = {r: name for r, name in arrays.items() if _is_float_sum(r)}
        elements = {r: f"{name}[{self.lane_slot}]" for r, name in arrays.items()}
        keeps = self._keep_arrays(sweep)

        with self._loops(self.nest.inner if sweep.per_element else ()):
            turns = {r: [element] for r, element in elements.items()}
            self._vectors("start", "end", lambda: self._compute(sweep, turns, keeps))
            if sums:
                position = flatten(self.nest.inner).text({})
                with body.block(f"if (({position}) % {_BLOCK} == {_BLOCK - 1})"):
                    for r, name in sums.items():
                        body.line(self._call("flush", r, name, slots))

        self.kept |= keeps | elements
        for r, name in arrays.items():
            if r in sums:
                body.line(self._call("finish", r, name, slots))
            if self.schedule.shared:
                body.line(self._call(f"team_{r.op}", r, "team", name, slots))

    def _finish_across(self, store: Store, sums: str) -> None:
        body, slots = self.body, self._slots_for(store)
        body.line(self._call("finish", store.value, sums, slots))
        body.line(self._call("team_sum", store.value, "team", sums, slots))
        self.kept.clear()
        with body.block("if (team->thread == 0)"), ExitStack() as loops:
            if not store.index.axes:
                body.line(body.store(store, f"{sums}[0]"))
                return
            *others, vector = self.nest.inner
            loops.enter_context(self._loops(others))
            total = f"{sums}[{self._element_slot()}]"
            self._vectors("0", str(vector.extent), lambda: body.line(body.store(store, total)))

    def _compute(
        self,
        sweep: Sweep,
        accumulators: dict[Expr, list[str]],
        keeps: dict[Expr, str] | None = None,
    ) -> None:
        """The body of a sweep. Stores come last, as one may overwrite what a load reads."""
        body = self.body
        statements = [f"{slot} = {body.value(expr)};" for expr, slot in (keeps or {}).items()]
        for reduction, turns in accumulators.items():
            updated = self._accumulated(reduction, turns[0])
            if len(turns) == 1:
                statements.append(f"{turns[0]} = {updated};")
            else:
                statements.append(f"ROTATE{len(turns)}({', '.join(turns)}, {updated});")
        for store in sweep.stores:
            if store.across:
                slot = self._element_slot() if store.index.axes else "0"
                statements.append(f"{self.sums[store]}[{slot}] += {body.value(store.value)};")
                continue
            value = store.value
            if value.op == "narrow" and value.detail == store.buffer.dtype:
                (value,) = value.args  # storing it rounds it
            once = "if (team->thread == 0) " * bool(self.schedule.shared and not sweep.per_element)
            statements.append(once + body.store(store, body.value(value)))
        for statement in statements:
            body.line(statement)

    def _accumulated(self, reduction: Expr, total: str) -> str:
        body, (term,), dtype = self.body, reduction.args, reduction.dtype
        if body.in_tail and not self.schedule.in_strips:
            neutral = body.value(identity(reduction.op, dtype))
            text = f"select_{body.type(dtype)}(tail, {body.value(term)}, {neutral})"
        elif (reduction.op, term.op, dtype) == ("sum", "mul", torch.float32) and not body.has(term):
            return f"fma_{body.type(dtype)}({', '.join(map(body.value, term.args))}, {total})"
        else:
            text = body.value(term)
        return body.combine(REDUCTIONS[reduction.op], dtype, total, text)

    def _vectors(self, start: str, end: str, compute: Callable[[], None], unroll: int = 1) -> None:
        """The innermost loop: whole vectors, then one partial vector if there can be one."""
        body, axis, lanes = self.body, self.schedule.vector, self.lanes
        assert axis

        def iteration() -> None:
            for expr, slot in self.kept.items():
                body.bind(expr, slot)
            compute()

        if not isinstance(axis.extent, int) or axis.extent >= lanes:
            header = f"for (i64 {axis} = {start}; {axis} <= {end} - {lanes}; {axis} += {lanes})"
            with body.block(header, axis, pragma=f"GCC unroll {unroll}" * (unroll > 1)):
                iteration()
        if exact_quotient(axis.extent, lanes) is None:
            rest = (
                axis.extent % lanes if isinstance(axis.extent, int) else f"{axis.extent} % {lanes}"
            )
            header = f"if (({end} - {start}) % {lanes})"
            with body.block(header, axis):
                mask = body.type(torch.bool)
                body.line(f"const int rest = {rest};")
                body.line(f"i64 {axis} = {end} - rest;")
                body.line(f"{mask} tail = ramp_{mask}(0, 1) < rest;")
                body.in_tail = True
                iteration()
                body.in_tail = False

    @contextmanager
    def _range(self, axis: Axis, multiple: int = 1) -> Iterator[tuple[str, str]]:
        if axis != self.schedule.shared:
            yield "0", str(axis.extent)
            return
        with self.body.block(""):
            self.body.line(f"Range mine = share(team, {axis.extent}, {multiple});")
            yield "mine.start", "mine.end"

    @contextmanager
    def _loops(self, axes: Sequence[Axis]) -> Iterator[None]:
        with ExitStack() as stack:
            for axis in axes:
                start, end = stack.enter_context(self._range(axis))
                header = f"for (i64 {axis} = {start}; {axis} < {end}; {axis}++)"
                stack.enter_context(self.body.block(header, axis))
            yield

    def _element_layout(self) -> tuple[list[Axis], str]:
        """A scratch array with a place for each element: its other axes, and vectors per line."""
        if self.schedule.in_strips:
            return list(self.nest.inner), str(self.lane_slots)
        return list(self.nest.inner[:-1]), _ceil(self.nest.inner[-1].extent, self.lanes)

    def _element_slots(self) -> str:
        others, line = self._element_layout()
        return _times(volume(others), line)

    def _element_slot(self) -> str:
        others, line = self._element_layout()
        return f"({flatten(others).text({})})*{line} + " * bool(others) + self.lane_slot

    def _slots_for(self, store: Store) -> str:
        return self._element_slots() if store.index.axes else "1"

    def _keep_arrays(self, sweep: Sweep) -> dict[Expr, str]:
        if sweep.per_element:
            slots, slot = self._element_slots(), self._element_slot()
        else:
            slots, slot = str(self.lane_slots), self.lane_slot
        return {e: f"{self._array('kept', e.dtype, slots)}[{slot}]" for e in sweep.keeps}

    def _sum_array(self, dtype: torch.dtype, slots: str) -> str:
        """Zeroed: the sums of the current block, then the totals, then their rounding errors."""
        name, kind = self._array("sums", dtype, _times(3, slots)), self.body.type(dtype)
        self.body.line(f"fill_{kind}({name}, {_times(3, slots)}, splat_{kind}(0));")
        return name

    def _array(self, purpose: str, dtype: torch.dtype, slots: str, kind: str = "") -> str:
        name, kind = f"{purpose}_{len(self.arrays)}", kind or self.body.type(dtype)
        offset = "".join(f" + {size}" for size in self.scratch)
        self.arrays.append(f"{kind} *{name} = ({kind} *)(team->scratch{offset});")
        size = _times(max(dtype.itemsize, 4) * self.lanes, slots)
        self.scratch.append(str(-(-int(size) // 64) * 64) if size.isdigit() else f"padded({size})")
        return name

    def _name(self, reduction: Expr) -> str:
        self.reduced += 1
        return f"{reduction.op}{self.reduced - 1}"

    def _call(self, helper: str, like: Expr, *arguments: str) -> str:
        return f"{helper}_{self.body.type(like.dtype)}({', '.join(arguments)});"


def _is_float_sum(reduction: Expr) -> bool:
    return reduction.op == "sum" and reduction.dtype.is_floating_point


def _ceil(size: Size, step: int) -> str:
    if isinstance(size, int):
        return str(-(-size // step))
    return str(size) if step == 1 else f"(({size} + {step - 1}) / {step})"


def _times(*factors: Size | str) -> str:
    texts = list(map(str, factors))
    number = math.prod(int(text) for text in texts if text.isdigit())
    parts = [str(number)] * (number != 1) + [text for text in texts if not text.isdigit()]
    return f"({'*'.join(parts)})" if len(parts) > 1 else "".join(parts) or "1"
