"""Pass 5 on a CPU: a scheduled nest as a C function, which every thread of the team runs."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from jitlab.kernels.c.values import TYPES, Body
from jitlab.kernels.expr import REDUCTIONS, Expr, cost, identity
from jitlab.kernels.index import Axis, flatten, volume
from jitlab.kernels.ir import Buffer, Scalar, Store
from jitlab.kernels.schedule import Schedule, Sweep
from jitlab.kernels.sizes import Size, contiguous_strides, exact_quotient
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
    grain = _WORK_PER_THREAD // (cost(nest.exprs) + 2 * len(nest.accesses)) + 1
    launcher = [
        f"static void {UNNAMED}_thread(const Team *team, const Argument *args) {{",
        f"    {UNNAMED}(team, {unpacked});",
        "}",
        f"int {UNNAMED}_launch(const Argument *args, int threads) {{",
        *(f"    i64 {name} = args[{n}].as_i64;" for n, name in sizes),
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
        rows = list(self.nest.outer[:-1] if schedule.in_strips else self.nest.outer)
        extent = self.nest.outer[-1].extent if schedule.in_strips else 1
        strips = _ceil(extent, schedule.strip)
        count = _times(volume(rows), strips)
        if schedule.shared:
            header = f"for (i64 task = 0; task < {count}; task++)"
        else:
            body.line(f"Range tasks = share(team, {count}, 1);")
            header = "for (i64 task = tasks.start; task < tasks.end; task++)"
        with body.block(header, *rows):
            for axis, stride in zip(rows, contiguous_strides(a.extent for a in rows), strict=True):
                step = _times(stride, strips)
                place = "task" if step == "1" else f"(u64)task / {step}"
                if axis != rows[0]:
                    place = f"{'(u64)' * (step == '1')}{place} % {axis.extent}"
                body.line(f"i64 {axis} = {place};")
            if schedule.in_strips:
                strip = f"(u64)task % {strips}" if rows else "task"
                end = f"min(start + {schedule.strip}, {extent})"
                start = f"{strip} * {schedule.strip}"
                bounds = f"0, end = {extent}" if strips == "1" else f"{start}, end = {end}"
                body.line(f"i64 start = {bounds};")
            yield

    def _sweep_row(self, sweep: Sweep) -> None:
        """Along a row: each lane reduces its own elements, and then the lanes are combined."""
        body = self.body
        *others, vector = self.nest.inner
        names = {reduction: self._name(reduction) for reduction in sweep.reductions}
        short = (
            not others and isinstance(vector.extent, int) and vector.extent <= _BLOCK * self.lanes
        )
        long = {r: name for r, name in names.items() if _is_float_sum(r) and not short}
        for reduction, name in names.items():
            kind = body.type(reduction.dtype)
            body.line(f"{kind} {name} = {body.value(identity(reduction.op, reduction.dtype))};")
            if reduction in long:
                body.line(f"{kind} {name}_lost = {{0}};")
        parts = names | {reduction: f"{name}_part" for reduction, name in long.items()}
        keeps = self._keep_arrays(sweep)
        compute = functools.partial(self._compute, sweep, parts, keeps)

        with self._loops(others), self._range(vector, self.lanes) as (start, end):
            if long:
                step = _BLOCK * self.lanes
                with body.block(f"for (i64 block = {start}; block < {end}; block += {step})"):
                    for reduction in long:
                        body.line(f"{body.type(reduction.dtype)} {parts[reduction]} = {{0}};")
                    body.line(f"i64 stop = min(block + {step}, {end});")
                    self._vectors("block", "stop", compute)
                    for r, name in long.items():
                        body.line(
                            self._call("accumulate", r, f"&{name}", f"&{name}_lost", parts[r])
                        )
            else:
                self._vectors(start, end, compute)

        self.kept |= keeps
        for reduction, name in names.items():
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
            self._vectors("start", "end", lambda: self._compute(sweep, elements, keeps))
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
        self, sweep: Sweep, accumulators: dict[Expr, str], keeps: dict[Expr, str] | None = None
    ) -> None:
        """The body of a sweep. Stores come last, as one may overwrite what a load reads."""
        body = self.body
        statements = [f"{slot} = {body.value(expr)};" for expr, slot in (keeps or {}).items()]
        for reduction, total in accumulators.items():
            term, dtype = body.value(reduction.args[0]), reduction.dtype
            if body.in_tail and not self.schedule.in_strips:
                neutral = body.value(identity(reduction.op, dtype))
                term = f"select_{body.type(dtype)}(tail, {term}, {neutral})"
            statements.append(
                f"{total} = {body.combine(REDUCTIONS[reduction.op], dtype, total, term)};"
            )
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

    def _vectors(self, start: str, end: str, compute: Callable[[], None]) -> None:
        """The innermost loop: whole vectors, then one partial vector if there can be one."""
        body, axis, lanes = self.body, self.schedule.vector, self.lanes
        assert axis

        def iteration() -> None:
            for expr, slot in self.kept.items():
                body.bind(expr, slot)
            compute()

        if not isinstance(axis.extent, int) or axis.extent >= lanes:
            header = f"for (i64 {axis} = {start}; {axis} <= {end} - {lanes}; {axis} += {lanes})"
            with body.block(header, axis):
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

    def _array(self, purpose: str, dtype: torch.dtype, slots: str) -> str:
        name, kind = f"{purpose}_{len(self.arrays)}", self.body.type(dtype)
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
    return str(-(-size // step)) if isinstance(size, int) else f"(({size} + {step - 1}) / {step})"


def _times(size: Size, factor: str) -> str:
    if factor.isdigit():
        return str(size * int(factor))
    return factor if size == 1 else f"({size}*{factor})"
