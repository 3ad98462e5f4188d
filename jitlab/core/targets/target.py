"""A function or module that jitlab compiles."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from jitlab.core.capture.assemble.compile_report import compile_report
from jitlab.core.capture.compile_log import CompileLog
from jitlab.core.capture.journal import Journal, Observers, changed
from jitlab.core.capture.listener import listener
from jitlab.core.capture.live.frame_names import names_in, show
from jitlab.core.capture.live.observers import known_names
from jitlab.core.errors import UsageError
from jitlab.core.gaps import noting_gaps
from jitlab.core.imports import uninterrupted
from jitlab.core.report import Kernel, Location, Phase, Report, TargetInfo
from jitlab.core.report.base import detached
from jitlab.core.report.experiments import Repair
from jitlab.core.report.report import Measurement
from jitlab.core.targets import call_wrappers, eviction, explain_exceptions
from jitlab.core.torch_api import dynamo, dynamo_cache, frames, settings, versions
from jitlab.core.torch_api.options import backend_name, check_options, for_torch, settings_of

Around = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
Occasion = Literal["first", "next", "compile"]
"""A call is the first in its cell or with a new hook, or one that follows, or one that compiles."""

_ONLY_ON_CALL = -3
"""As `prepared_at`, it brings the next call to `on_call`, though the observers have no news."""

alive: weakref.WeakSet["Target"] = weakref.WeakSet()


class LiveProgram(NamedTuple):
    """A generated program as it lives in memory. Its kernels are globals in `namespace`."""

    graph: str
    phase: Phase
    kernels: list[Kernel]
    code: str
    namespace: dict[str, Any]


class Compiled:
    """Compiled code with a report of its own: a target, or what plain `torch.compile` returned."""

    name: str
    options: dict[str, Any]
    journal: Journal

    def report(self) -> Report:
        return self.journal.report()

    def attach(self, result: Measurement | Repair) -> None:
        self.journal.notes.add(detached(result))
        self.journal.publish()

    def programs(self) -> list[LiveProgram]:
        found = []
        for compiled in (each for each in self.journal.compiles if each.succeeded):
            for program in compiled.graphs.programs:
                phase, namespace = program.phase, program.namespace
                kernels = [k for k in compile_report(compiled).kernels if k.phase == phase]
                if namespace is not None:
                    found.append(LiveProgram(compiled.id, phase, kernels, program.text, namespace))
        return found


class Target(Compiled):
    """A compiled function or module. Its entry alone owns it, so it is freed with that."""

    def __init__(
        self,
        subject: Any,
        name: str,
        options: dict[str, Any],
        observers: Observers,
        location: Location | None = None,
        private: bool = False,
    ) -> None:
        self.is_module = isinstance(subject, torch.nn.Module)
        self._subject = weakref.ref(subject) if self.is_module else lambda: subject
        self.is_container = self.is_module and bool(call_wrappers.blocks_of(subject))
        """It is a `ModuleList` or the like. Its entry takes one of its blocks first."""
        self.private = private
        """It is jitlab's own, for a measurement: no recording sees it."""
        self.run: Callable[..., Any]
        """What the entry calls."""
        self.is_diverted = False
        self.investigate: Callable[..., None] = lambda target, graph, failure: None
        """Experiments on a graph that has failed. They need a higher layer, which sets this."""
        self.on_call: Callable[[Occasion], bool] = lambda occasion: False
        """It is told of a call from within it, and says whether it wants to hear of the next."""
        self._observed_at = -1
        self._observers = observers
        self._around: Around | None = None
        self._entry: Callable[[], Any] = lambda: None
        self._releases: list[Callable[[], object]] = []
        self.configure(name, options, location)
        alive.add(self)

    def configure(self, name: str, options: dict[str, Any], location: Location | None) -> None:
        """Start afresh with these options."""
        check_options(options)
        self.release()
        self.name, self.options, self.active = name, options, True
        self.prepared_at = -1
        self.journal = Journal(self._observers, self._describe(location))
        with uninterrupted():  # `torch.compile` imports its backend.
            backend = self._compile()
        self.around = self._around
        abandon = eviction.evict_after(self, self.journal.compiles, backend)
        self._releases = [abandon, listener.hold(self, self.journal)]

    def _compile(self) -> object:
        """Compile, and return the backend. A step that this torch cannot do is left out."""
        notes, backend = self.journal.notes, None
        self.root: Callable[..., Any] = self.subject
        """The function at which Dynamo is switched on."""
        self.is_stock = False
        if self.is_module:
            with noting_gaps(notes, f"the layers of `{self.name}`, if it is a stock module"):
                self.is_stock = call_wrappers.is_stock(self.subject)
            self.root = call_wrappers.module_root(self.subject, self.is_stock)
        compiled = self.wrapper = dynamo_cache.compile_apart(self.root, for_torch(self.options))
        with noting_gaps(notes, f"the compiles that `{self.name}` may share with other code"):
            call_wrappers.hide_from_dynamo()
            if compiled is not self.root:
                backend, self.root = dynamo_cache.isolate(compiled), dynamo_cache.own_root(compiled)
            if code := getattr(self.entered, "__code__", None):
                dynamo_cache.start_afresh(code)
        if (own := settings_of(self.options)) and not self.options.get("disable"):
            with noting_gaps(notes, f"the settings of `{self.name}`"):
                settings.apply_to(compiled, own)
        if self.is_module and not self.is_container:
            compiled = call_wrappers.with_module(compiled, self._subject)
        self._compiled = compiled
        return backend

    def _describe(self, location: Location | None) -> TargetInfo:
        shown = {k: show(v) for k, v in self.options.items() if k != "backend"}
        info = TargetInfo(
            self.name, "function", backend_name(self.options), "waiting", location, shown
        )
        if self.is_module:
            info.kind = "module"
            modules = self.subject.named_modules(prefix=self.name)
            info.modules = {path: type(module).__name__ for path, module in modules}
        return info

    def release(self) -> None:
        """Drop what this target has compiled, along with that of targets that have been freed."""
        for release in self._releases:
            release()
        eviction.evict_abandoned()

    def forget_compiles(self) -> None:
        """Have the next call compile anew. The journal stays, so its inspectors do too."""
        eviction.evict_now(list(self.journal.compiles))
        self.journal.compiles.clear()
        self.journal.called = self.journal.inlined = False
        self.prepare_again()
        self.journal.publish()

    def deactivate(self) -> None:
        self.release()
        self.active = False
        self.run = self._compiled = self.wrapper = self.subject

    def new_entry(self) -> Callable[..., Any]:
        if self.is_container:
            entry = call_wrappers.function_entry(self, call_wrappers.call_block)
        elif self.is_module:
            entry = call_wrappers.module_entry(self, self._subject)
        else:
            entry = call_wrappers.function_entry(self, self.subject)
        self._entry = weakref.ref(entry)
        return entry

    def install(self) -> Any:
        """Make the entry, and return it, or else the module, which now goes through it."""
        entry = self.new_entry()
        for module, its_entry in self.module_entries(entry).items():
            module._compiled_call_impl = its_entry
        return self.subject if self.is_module else entry

    def module_entries(self, entry: Callable[..., Any]) -> dict[Any, Callable[..., Any]]:
        """What the module, or each of a container's blocks, must call to go through `entry`."""
        if not self.is_container:
            return {self.subject: entry} if self.is_module else {}
        blocks = call_wrappers.blocks_of(self.subject)
        own = {block: call_wrappers.block_entry(entry, block) for block in blocks}
        return {self.subject: call_wrappers.ModuleEntry(entry), **own}

    @property
    def call(self) -> Callable[..., Any]:
        """Calls the compiled form."""
        entry: Callable[..., Any] = self._entry()
        return entry

    @property
    def callable(self) -> Callable[..., Any]:
        """What to call with the arguments that the entry got."""
        called: Callable[..., Any] = (
            self.subject if self.is_module and not self.is_container else self.call
        )
        return called

    @property
    def subject(self) -> Any:
        """The original function, or the module."""
        return self._subject()

    @property
    def entered(self) -> Callable[..., Any]:
        """The function that gets the caller's arguments."""
        if self.is_container:
            return call_wrappers.call_block
        function: Callable[..., Any] = self.subject.forward if self.is_module else self.subject
        return function

    @property
    def around(self) -> Around | None:
        """When set, it makes each outermost call: `around(compiled, args, kwargs)`."""
        return self._around

    @around.setter
    def around(self, around: Around | None) -> None:
        self._around = around
        self.run = self._intercept if around else self._compiled

    def uncompiled(self) -> Callable[..., Any]:
        """What the entry would call if there were no compiler."""
        if self.is_container:
            return call_wrappers.call_block
        plain: Callable[..., Any] = self.subject._call_impl if self.is_module else self.subject
        return plain

    @contextlib.contextmanager
    def diverted(self, run: Callable[..., Any]) -> Iterator[None]:
        """Within the block the entry calls `run`, and the report hears nothing of those calls."""
        earlier = self.run, self.is_diverted, self.prepared_at
        self.run, self.is_diverted = run, True
        try:
            yield
        finally:
            self.run, self.is_diverted, self.prepared_at = earlier

    @call_wrappers.untraced
    def _intercept(self, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        assert self._around is not None
        self.run = self._compiled
        try:
            return self._around(self._compiled, args, kwargs)
        finally:
            self.around = self._around

    @call_wrappers.untraced
    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Returns whether the observers have looked, and so must see the result too."""
        if self.is_diverted:
            self.prepared_at = RemovableHandle.next_id
            return False
        if self.prepared_at == _ONLY_ON_CALL and self._observed_at == RemovableHandle.next_id:
            self.prepared_at = _ONLY_ON_CALL if self.on_call("next") else self._observed_at
            return False
        notes, module = self.journal.notes, self.subject
        with noting_gaps(notes, f"the first calls of `{self.name}`"):
            if not self.active or dynamo.is_forced_eager():
                return False
        called, given = (args[0], args[1:]) if self.is_container else (module, args)
        if self.is_stock and hasattr(called, "_initialize_hook"):
            called._infer_parameters(called, given, kwargs)  # A lazy module cannot do this traced.
        if not self.journal.called:
            self.journal.called = True
            self.journal.touch()
        wants_next = self.on_call("first")
        for observe, what in self._observers.before_call:
            with noting_gaps(notes, what):
                observe(self, args, kwargs)
        self._observed_at = RemovableHandle.next_id
        self.prepared_at = _ONLY_ON_CALL if wants_next else self._observed_at
        return True

    @call_wrappers.untraced
    def returned(self, result: Any) -> None:
        for observe, what in self._observers.after_call:
            with noting_gaps(self.journal.notes, what):
                observe(self, result)

    def prepare_again(self) -> None:
        """Have the observers look before the next call, though it is not a cell's first."""
        if self.prepared_at != -1:
            self.prepared_at = -2

    @call_wrappers.untraced
    def failed(self, error: Exception) -> None:
        if isinstance(error, SystemError) and isinstance(error.__cause__, KeyboardInterrupt):
            raise error.__cause__  # Stop has landed in Python that Dynamo's C++ was calling.
        if self.is_diverted:
            return
        with noting_gaps(self.journal.notes, f"an error in `{self.name}`"):
            investigate = functools.partial(self.investigate, self)
            explain_exceptions.explain_call(error, self.name, self.journal, investigate)


def find(subject: object) -> Target | None:
    """The target of a compiled function, of a method made from one, or of a module."""
    if isinstance(subject, torch.nn.Module):
        subject = vars(subject).get("_compiled_call_impl")
    elif inspect.ismethod(subject):
        subject = subject.__func__
    target = call_wrappers.target_of(subject)
    return target if target and target.active else None


def container_of(block: object) -> Target | None:
    """The target of the `ModuleList` or the like through which a module is compiled."""
    is_module = isinstance(block, torch.nn.Module)
    return (
        find(call_wrappers.shared_entry(vars(block).get("_compiled_call_impl")))
        if is_module
        else None
    )


def target_for(subject: Any) -> Target:
    if target := find(subject) or container_of(subject):
        return target
    name = getattr(subject, "__name__", f"This {type(subject).__name__}")
    if call_wrappers.target_of(subject):
        raise UsageError(f"{name} was made eager by `unjit`. Compile it again to get a report.")
    raise UsageError(
        f"{name} is not a jitlab target, nor what `torch.compile` returned. Compile it with "
        "`%%jit` or `jitlab.jit`."
    )


@contextlib.contextmanager
def scratch(
    subject: Any, observers: Observers, name: str = "", /, **options: Any
) -> Iterator[Target]:
    """A throw-away target. It leaves `subject`, and any real target of it, as they are."""
    real = find(subject)
    if real is not None and not real.is_module:
        subject = (
            real.subject.__get__(subject.__self__) if inspect.ismethod(subject) else real.subject
        )
    name = name or (real.name if real else getattr(subject, "__name__", type(subject).__name__))
    target = Target(subject, name, options, observers, private=True)
    entry = target.new_entry()
    try:
        yield target
    finally:
        target.release()
        changed.discard(target.journal)  # What a trial has run into is no news of the user's cell.
        del entry


def name_variables(compiled: CompileLog) -> None:
    code, variables, _ = frames.compiled_frame()
    entered = None
    target = call_wrappers.running_target()
    if target and all(each.frame_id == compiled.frame_id for each in target.journal.compiles):
        blocks = call_wrappers.blocks_of(target.subject)
        entered = blocks[0].forward if blocks else target.entered
    compiled.frame.names = names_in(code, variables, known_names(compiled), entered)


def tell_of_compile(compiled: CompileLog) -> None:
    target = call_wrappers.running_target()
    if target and not compiled.is_compiled_autograd:
        target.on_call("compile")


def charge_own_budget(compiled: CompileLog) -> None:
    target = None if versions.isolates_recompiles() else call_wrappers.running_target()
    if target and dynamo_cache.is_isolated(frames.backend()):
        own, guards = weakref.WeakSet([target]), frames.logged_guards()
        dynamo_cache.count_only_if(guards, lambda: call_wrappers.running_target() in own)


def note_inlined(compiled: CompileLog) -> None:
    trace = frames.logged_trace()
    traced = set(map(id, trace.codes()))
    for target in list(alive):
        if target.is_module:
            inlined = trace.has_followed(target.subject)
        else:
            inlined = id(getattr(inspect.unwrap(target.subject), "__code__", None)) in traced
        is_news = not (target.journal.inlined or target.is_diverted)
        if inlined and is_news and compiled not in target.journal.compiles:
            target.journal.inlined = True
            target.journal.touch()
