"""Turns the watched passes into the report's."""

from collections.abc import Iterator

from jitlab.core.capture.assemble.compile_report import compile_report
from jitlab.core.capture.compile_log import CompileLog
from jitlab.core.capture.journal import Journal
from jitlab.core.hooks import tensor_hooks
from jitlab.core.hooks.passes import BACKENDS_MODULE, Passes, SeenStep
from jitlab.core.hooks.registry import HookRegistry, SeenHook, registry_of
from jitlab.core.hooks.traced_calls import TracedCalls
from jitlab.core.report.hooks import Pass, Step
from jitlab.core.torch_api import versions


def hook_id(seen: SeenHook) -> str:
    return f"{seen.callback.name}#{seen.serial}"


def describe_passes(journal: Journal) -> tuple[list[Pass], dict[SeenHook, bool]]:
    """The passes, and whether each hook ran in them. A hook that was not watched is left out."""
    registry, passes = registry_of(journal), journal.parts.of(Passes)
    described, ran = [], dict[SeenHook, bool]()
    unplaced: set[SeenHook] = set()
    for seen in (*passes.forward, *passes.backward):
        each = Pass(seen.phase, [], seen.location, journal.target.name if journal.target else None)
        described.append(each)
        if seen.unseen:
            each.unseen = seen.unseen
            unplaced.update(seen.known)
            continue
        for step in _with_traced_hooks(seen.steps, registry, unplaced):
            hook = hook_id(step.hook) if step.hook else None
            graph = step.graph.id if step.graph else None
            each.steps.append(Step(step.placement, hook, step.module, graph))
            if step.hook:
                ran[step.hook] = True
        ran = dict.fromkeys(seen.known, False) | ran
    unplaced.update(hook for hook in ran if versions.is_function_body(hook.body))
    return described, {hook: did for hook, did in ran.items() if did or hook not in unplaced}


def _with_traced_hooks(
    steps: list[SeenStep], registry: HookRegistry, unplaced: set[SeenHook]
) -> Iterator[SeenStep]:
    """`steps`, with the hooks in each compiled backward. Those with no node join `unplaced`."""
    traced: list[SeenStep] = []
    for step in steps:
        if not (step.module == BACKENDS_MODULE and step.hook and step.hook.kind == "forward-pre"):
            yield from traced
            traced = []
        yield step
        if step.placement == "backward-graph" and step.graph and not step.hook:
            hooks = step.graph.parts.of(TracedCalls).intermediates
            bodies = (hook.body for hook in hooks)
            waiting = dict(zip(bodies, tensor_hooks.entries(registry, hooks), strict=True))
            for site in _backward_sites(step.graph):
                for body in [body for body in waiting if site.startswith(f"{body}.")]:
                    traced.append(SeenStep(waiting.pop(body), "", "backward-graph", step.graph))
            unplaced.update(waiting.values())
    yield from traced


def _backward_sites(compiled: CompileLog) -> Iterator[str]:
    """Where each node of a backward graph comes from, in the graph's order."""
    logged = next((graph for graph in compiled.graphs.aten if graph.stage == "backward"), None)
    links = (logged and logged.links) or {}
    for graph in compile_report(compiled).graphs[:1] if links else []:
        nodes = graph.stages["backward"].nodes
        yield from (links[node.name] for node in nodes if node.name in links)
