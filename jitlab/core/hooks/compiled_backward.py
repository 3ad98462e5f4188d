"""The hooks in a graph of compiled autograd: those of every target, and of eager code."""

from collections import Counter

from jitlab.core.capture.compile_log import CompileLog
from jitlab.core.capture.journal import Journal
from jitlab.core.capture.listener import listener
from jitlab.core.hooks.callbacks import Callback, of_callable
from jitlab.core.hooks.dynamo_sources import Scope
from jitlab.core.hooks.passes import Passes, SeenPass, SeenStep
from jitlab.core.hooks.registration_calls import find_registration
from jitlab.core.hooks.registry import HookRegistry, TracedFunctions, registry_of
from jitlab.core.source.locations import Frame, is_resume, locate


def place_hooks(
    compiled: CompileLog, scope: Scope, own: list[HookRegistry], inlined: list[Callback]
) -> None:
    """Note the hooks among the `inlined` functions. Those of no target go in `own`."""
    claimed: set[Frame] = set()
    traced = compiled.parts.of(TracedFunctions)
    journals = [each for each in set(listener.held) if registry_of(each).under_compiled_autograd]
    for journal in journals:
        for each, callback in registry_of(journal).backward_code():
            claimed.add(callback.start)
            if callback.start in traced:
                each.backward_in = compiled
                journal.touch()
    for callback in map(of_callable, filter(callable, scope.variables.get("hooks", ()))):
        if callback.start not in claimed and (site := find_registration(callback)):
            for registry in own:
                hook = registry.note(site.kind, site.owner, callback, 0, site.location)
                if callback.start in traced:
                    hook.backward_in = compiled
    _note_order(compiled, [each for each in journals if each.target], inlined)


def _note_order(compiled: CompileLog, journals: list[Journal], inlined: list[Callback]) -> None:
    """The graph names each hook's function, but not the module or tensor that it is on."""
    hooks = {
        journal: [s for s in registry_of(journal).hooks_seen.values() if s.phase == "backward"]
        for journal in journals
    }
    uses = Counter(seen.callback.code for own in hooks.values() for seen in own)
    for journal, own in hooks.items():
        by_code = {seen.callback.code: seen for seen in own}
        run = [by_code[each.code] for each in inlined if each.code in by_code]
        if not run:
            continue
        seen = SeenPass("backward", locate(compiled.frame.stack), is_compiled=True)
        if compiled.breaks or is_resume(compiled.frame.stack[-1].function):
            seen.unseen = "Compiled autograd ran it, in a graph that breaks."
        elif any(uses[each.callback.code] > 1 for each in run):
            seen.unseen = "Compiled autograd ran it, and several hooks share one function."
        else:
            seen.steps = [SeenStep(each, "", "backward-graph", compiled) for each in run]
            seen.known = [each for each in own if each.callback.start.file]
        journal.parts.of(Passes).backward = [seen]
