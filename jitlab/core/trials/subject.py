"""What is measured, and the ways in which it can be run: eagerly, as written, or in private.

A call that reaches compiled code runs that code as it stands, with its own caches. One that reaches
none, or that names another backend, is compiled whole and in private, which adds no graph to the
user's targets.
"""

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jitlab.core.capture.assemble.kernels import bare_kernels
from jitlab.core.capture.export_reports import is_shipped
from jitlab.core.capture.listener import listener
from jitlab.core.capture.parse.inductor_output import phase_of
from jitlab.core.errors import UsageError
from jitlab.core.observers import OBSERVERS
from jitlab.core.report import Graph, Report
from jitlab.core.report.base import detached
from jitlab.core.report.experiments import Repair
from jitlab.core.report.report import Measurement
from jitlab.core.source.locations import is_library
from jitlab.core.targets import call_wrappers, eviction
from jitlab.core.targets.adopted import adopt, heard_of
from jitlab.core.targets.target import (
    Compiled,
    LiveProgram,
    Target,
    alive,
    container_of,
    find,
    scratch,
)
from jitlab.core.torch_api import compiled_calls, dynamo_cache, entrances, frames, graph_runs
from jitlab.core.torch_api.entrances import Entrance
from jitlab.core.torch_api.options import backend_name

Options = dict[str, Any]
Stance = Callable[[], contextlib.AbstractContextManager[Any]]

_TRACING = ("dynamic", "fullgraph", "settings")
_DEPTHS = {"eager": 0, "aot_eager": 1, "inductor": 3}
"""How much of the compiler a backend uses. Any other counts as 2."""


@dataclass(eq=False)
class Part:
    """A target, or something from plain `torch.compile`, that the call reaches."""

    name: str
    options: Options
    target: Target | None = None
    entrance: Entrance | None = None
    nested: bool = False
    """It is called only from within another part."""

    @property
    def key(self) -> object:
        return self.entrance.key if self.entrance else None


@dataclass
class Variant:
    """One way to run the call."""

    name: str
    fn: Callable[..., Any]
    stance: Stance = contextlib.nullcontext
    """The context to call `fn` in."""
    targets: list[Target] = field(default_factory=list)
    """The targets whose graphs this variant runs."""
    eager: bool = False
    private: bool = False
    """It is a compile of the whole callable, which the user's program never runs."""
    foreign: bool = False
    """It runs graphs of plain `torch.compile`, of which a report need not tell."""
    adopted: list[Compiled] = field(default_factory=list)
    """Of those, the ones whose compiles jitlab has heard."""
    _found: list[LiveProgram] = field(default_factory=list)

    def reports(self) -> list[Report]:
        return [each.report() for each in (*self.targets, *self.adopted)]

    def graphs(self) -> list[Graph]:
        return [graph for report in self.reports() for graph in report.graphs]

    def graphs_by_torch_id(self) -> dict[str, Graph]:
        """The latest graph with each id: `torch._dynamo.reset()` lets torch use one again."""
        return {graph.id.partition("#")[0]: graph for graph in self.graphs()}

    def programs(self) -> list[LiveProgram]:
        owners = (*self.targets, *self.adopted)
        return [*(program for each in owners for program in each.programs()), *self._found]

    def find_programs(self, run: Callable[[], object]) -> None:
        """Add those of plain `torch.compile`, which show only when `run` makes the call."""
        if not self.foreign:
            return
        with graph_runs.inductor_programs() as ran:
            run()
        known = {program.code for program in self.programs()}
        for code, namespace in ran:
            if code not in known:
                kernels = bare_kernels(code)
                self._found.append(LiveProgram("", phase_of(code), kernels, code, namespace))


class Subject:
    """What is measured. Closing it frees all that was compiled for the purpose.

    Which compiled code a plain callable reaches is known once it has run within `surveying`.
    """

    is_shipped = False
    """It is an exported program or a package."""

    def __init__(
        self,
        fn: Callable[..., Any],
        against: Callable[..., Any] | None = None,
        allow_effects: bool = False,
    ) -> None:
        if is_shipped(fn) and not self.is_shipped:
            raise UsageError(
                "Of the measurements, only `check` and `bench` take a package or a program."
            )
        for each in (fn,) if against is None else (fn, against):
            if not callable(each):
                raise UsageError(
                    f"Expected a function or a module, not a {type(each).__name__}. "
                    "Give the callable and its arguments apart, as in `(f, (x,))`."
                )
        self.fn, self.name = fn, _name_of(fn)
        self.roots: list[tuple[str, Any]] = []
        """If `fn` is jitlab's own, what of the user's it calls and uses, by name."""
        self.allow_effects = allow_effects
        """Its trials repeat the call's writes and other effects, and do not stop them."""
        self.against = None if against is None else Subject(against)
        if self.against:
            self.against.name = variable_name(against) or self.against.name
        self.eager = Variant("eager", _plain(fn), _all_eager, eager=True)
        self.parts: list[Part] = []
        if target := find(fn):
            self.parts.append(_part_of(target))
        elif not container_of(fn) and (entrance := entrances.entrance_of(fn)):
            self.parts.append(_part_of(entrance))
        self.is_compiled = bool(self.parts)
        """The callable is itself compiled, with no plain Python around that."""
        self.uses_threads = False
        self._scratch = contextlib.ExitStack()
        self._variants: dict[str, Variant] = {}
        self._only: dict[str, Any] = {}

    def require_fit(self, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> None:
        """Raise if the call is not safe to make. Python code sees to that for itself."""

    @contextlib.contextmanager
    def surveying(self) -> Iterator[None]:
        """The stance for an eager run that adds what the call reaches to `parts`."""
        # The call may start threads of its own. Those that are there already are not its.
        own = threading.current_thread()
        strangers = set(threading.enumerate()) - {own}

        def see(entrance: Entrance, nested: bool) -> None:
            if threading.current_thread() in strangers:
                return
            self.uses_threads |= threading.current_thread() is not own
            target = call_wrappers.running_target() if entrance.is_jitlabs else None
            key = None if target else entrance.key
            part = next((p for p in self.parts if (p.target, p.key) == (target, key)), None)
            if part is None:
                self.parts.append(part := replace(_part_of(target or entrance), nested=True))
                self.forget_variants()
            part.nested &= nested or self.is_compiled

        with compiled_calls.all_eager(), entrances.watched(see):
            yield

    @property
    def outer_parts(self) -> list[Part]:
        return [part for part in self.parts if not part.nested]

    @property
    def options(self) -> Options:
        """The arguments of `torch.compile`. Of several parts', those that compile the furthest."""
        given = (part.options for part in self.outer_parts)
        return max(given, key=lambda each: _DEPTHS.get(backend_name(each), 2), default={})

    @property
    def backend(self) -> str:
        """The backend that `compiled` runs. Several are joined with "+"."""
        names = dict.fromkeys(backend_name(part.options) for part in self.outer_parts)
        return "+".join(names) or backend_name({})

    @property
    def reference(self) -> Variant:
        """What a check takes to be right."""
        return self.against.eager if self.against else self.eager

    def baseline(self) -> Variant:
        """What a benchmark's speed-ups are relative to."""
        if self.against is None:
            return self.eager
        return replace(self.against.as_written(), name=self.against.name)

    def as_written(self) -> Variant:
        """The call as the user's program makes it, caches and all."""
        targets = [part.target for part in self.parts if part.target]
        foreign = len(targets) < len(self.parts)
        heard = dict.fromkeys(heard_of(part.entrance) for part in self.parts if part.entrance)
        adopted = list[Compiled](filter(None, heard))
        return Variant(self.backend, self.fn, targets=targets, foreign=foreign, adopted=adopted)

    def compiled(self) -> Variant:
        """The call as written, or a private compile if that would run no compiled code."""
        return self.as_written() if self.parts else self.whole({})

    def whole(self, options: Options) -> Variant:
        """A private compile of the whole callable. Whatever it reaches becomes part of that."""
        key = f"whole {options!r}"
        if key not in self._variants:
            history = compiled_calls.SizeHistory()
            source = self.fn if find(self.fn) else self.eager.fn
            own = self._new_target(source, options, history)
            compiler = entrances.entrance_of(own.wrapper)
            stance = functools.partial(diverted, {}, lambda _: compiler, history)
            self._variants[key] = Variant(
                backend_name(options), own.call, stance, [own], private=True
            )
        return self._variants[key]

    def variant(self, options: Options) -> Variant:
        """The call as written, with a fresh and private compile in the place of each part.

        `options` stand for `self.options`. Each part's own are changed as those were.
        """
        if self._only:
            key = f"{list(self._only)} {options!r}"
            if key not in self._variants:
                self._variants[key] = self.of_modules(self._only, options)
            return self._variants[key]
        if not self.parts:
            return self.whole(options)
        key = repr(options)
        if key not in self._variants:
            self._variants[key] = self._with_stand_ins(options)
        return self._variants[key]

    @contextlib.contextmanager
    def compiling_only(self, modules: dict[str, Any]) -> Iterator[None]:
        """A block in which each `variant` is `of_modules`, those that a check makes included."""
        self._only = modules
        try:
            yield
        finally:
            self._only = {}

    def of_modules(self, modules: dict[str, Any], options: Options) -> Variant:
        """The call with a private compile of each of these modules, and all the rest eager."""
        history = compiled_calls.SizeHistory()
        made = [self._new_target(each, options, history, name) for name, each in modules.items()]
        entries = {m: entry for own in made for m, entry in own.module_entries(own.call).items()}

        @contextlib.contextmanager
        def stance() -> Iterator[None]:
            with diverted({}, lambda _: None, history), contextlib.ExitStack() as stack:
                for module, entry in entries.items():
                    stack.enter_context(_entered_through(module, entry))
                yield

        return Variant(backend_name(options), self.fn, stance, made, private=True)

    def _with_stand_ins(self, options: Options) -> Variant:
        history = compiled_calls.SizeHistory()
        runs: dict[Target, Callable[..., Any]] = {}
        compilers: dict[Part, Entrance | None] = {}
        fn, made = self.fn, []
        for part in self.parts:
            changed = self.options_for(part, options)
            if part.target:
                made.append(own := self._new_target(part.target.subject, changed, history))
                runs[part.target] = own.call
                continue
            if adopted := part.entrance and heard_of(part.entrance):
                with history.in_use():
                    self._scratch.enter_context(adopted.taken_up_again())
            # torch's wrapper stays, and borrows this target's compiler. The call goes through the
            # target, so that those compiles are filed with it.
            if (dynamic := changed.get("dynamic")) != part.options.get("dynamic"):
                # It is torch's wrapper that applies this argument, so here settings stand for it.
                sizes = {"assume_static_by_default": not dynamic}
                sizes["automatic_dynamic_shapes"] = dynamic is not False
                changed = changed | {"settings": sizes | (changed.get("settings") or {})}
            made.append(own := self._new_target(self.eager.fn, changed, history, part.name))
            compilers[part] = entrances.entrance_of(own.wrapper)
            own.run, fn = fn, own.call

        def compiler_for(entered: Entrance) -> Entrance | None:
            return next((each for part, each in compilers.items() if part.key == entered.key), None)

        stance = functools.partial(diverted, runs, compiler_for, history)
        name = self.backend if options == self.options else backend_name(options)
        return Variant(name, fn, stance, made)

    def options_for(self, part: Part, options: Options) -> Options:
        """The options of one part, when `options` stand for `self.options`."""
        changed = {k: v for k, v in options.items() if self.options.get(k) != v}
        if _backend(options) == _backend(self.options) and "options" not in changed:
            return part.options | changed
        if _backend(options) == _backend(self.options) != _backend(part.options):
            return part.options  # One backend's settings mean nothing to another.
        kept = {k: v for k, v in part.options.items() if k in _TRACING}
        return kept | {k: v for k, v in options.items() if k in changed or k not in _TRACING}

    def _new_target(
        self, source: Any, options: Options, history: compiled_calls.SizeHistory, name: str = ""
    ) -> Target:
        eviction.evict_abandoned()  # Other targets' sizes are in the real history.
        with history.in_use():
            freeing = contextlib.ExitStack()
            target = freeing.enter_context(scratch(source, OBSERVERS, name, **options))

        def free() -> None:
            eviction.evict_abandoned()
            with history.in_use():
                freeing.close()

        self._scratch.callback(free)
        return target

    def alone(self, variant: Variant, part: Part) -> Variant:
        """`variant`, with each outer part but this one left eager."""
        others = [each for each in self.outer_parts if each is not part]
        keys = {each.key for each in others}

        @contextlib.contextmanager
        def stance() -> Iterator[None]:
            with (
                variant.stance(),
                _uncompiled(each.target for each in others if each.target),
                entrances.redirected(lambda each: None if each.key in keys else each),
            ):
                yield

        return replace(variant, name=backend_name(part.options), stance=stance)

    def with_backend(self, backend: Any, **more: Any) -> Options:
        """The subject's options for tracing, with another backend behind them."""
        kept = {k: v for k, v in self.options.items() if k in _TRACING}
        return {**kept, "backend": backend, **more}

    def attach(self, result: Measurement | Repair) -> None:
        """Add `result` to the open recordings, and to each report that the call reaches first."""
        parts = [*self.outer_parts, *(self.against.outer_parts if self.against else ())]
        reached = (adopt(p.entrance, OBSERVERS) if p.entrance else p.target for p in parts)
        for compiled in filter(None, dict.fromkeys(reached)):
            compiled.attach(result)
        for journal in list(listener.recordings):
            journal.notes.add(detached(result))

    def forget_variants(self) -> None:
        """Have the next request for each private variant compile it again."""
        self._variants.clear()

    def close(self) -> None:
        self.forget_variants()
        self._scratch.close()
        if any(part.entrance for part in self.parts):
            dynamo_cache.tolerate_deleted_globals()
        if self.against:
            self.against.close()


@contextlib.contextmanager
def _entered_through(module: Any, entry: Callable[..., Any]) -> Iterator[None]:
    """A trial may put the module's attributes back before the block ends."""
    name, attributes = "_compiled_call_impl", vars(module)
    earlier = {name: attributes[name]} if name in attributes else {}
    attributes[name] = entry
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(earlier)


@contextlib.contextmanager
def _uncompiled(targets: Iterable[Target]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for target in targets:
            stack.enter_context(target.diverted(target.uncompiled()))
        yield


def _users_targets() -> list[Target]:
    return [target for target in alive if not target.private and target.subject is not None]


@contextlib.contextmanager
def _all_eager() -> Iterator[None]:
    """Targets are passed by, since the microseconds of their wrappers are not eager's."""
    with compiled_calls.all_eager(), _uncompiled(_users_targets()):
        yield


@contextlib.contextmanager
def diverted(
    runs: dict[Target, Callable[..., Any]],
    compiler_for: Callable[[Entrance], Entrance | None],
    history: compiled_calls.SizeHistory,
) -> Iterator[None]:
    """A block in which nothing that the user has compiled can gain a graph."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_uncompiled(each for each in _users_targets() if each not in runs))
        for target, run in runs.items():
            stack.enter_context(target.diverted(run))
        stack.enter_context(entrances.redirected(compiler_for))
        stack.enter_context(history.in_use())
        yield


def _part_of(compiled: Target | Entrance) -> Part:
    if isinstance(compiled, Target):
        return Part(compiled.name, dict(compiled.options), compiled)
    return Part(_name_of(compiled.subject), compiled.options(), entrance=compiled)


def _backend(options: Options) -> Any:
    return options.get("backend") or "inductor"


def _plain(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` without the compiler's wrapper, whose microseconds must not count as eager's."""
    if isinstance(fn, types.MethodType):
        return types.MethodType(_plain(fn.__func__), fn.__self__)
    if (target := find(fn)) and not target.is_module:
        return target.uncompiled()
    return fn if container_of(fn) else compiled_calls.uncompiled(fn) or fn


def users_variables() -> list[tuple[str, Any]]:
    """The locals, and then the globals, of the user's running code."""
    frame = next((f for f in frames.running() if not is_library(f.f_code.co_filename)), None)
    return [*frame.f_locals.items(), *frame.f_globals.items()] if frame else []


def variable_name(value: Any) -> str | None:
    """What the user's running code calls `value`. Two modules of one class need telling apart."""
    variables = users_variables()
    return next((n for n, each in variables if each is value and not n.startswith("_")), None)


def _name_of(fn: Any) -> str:
    if target := find(fn):
        return target.name
    if entrance := entrances.entrance_of(fn):
        fn = entrance.subject
    fn = getattr(fn, "func", fn)
    return str(getattr(fn, "__name__", type(fn).__name__))
