"""`cache-miss`: a graph that torch's disk caches could not serve, and what stood in the way."""

from collections.abc import Iterator

from jitlab.core.findings._costs import cost_of_misses
from jitlab.core.findings._remedies import KEEP_THE_CACHE, setting
from jitlab.core.findings._words import listed, quoted, sentence
from jitlab.core.report import Evidence, Finding, Graph, Remedy, Report
from jitlab.core.report.report import Severity
from jitlab.core.report.startup import CacheChange, CacheLookup

_MOST_TOLD = 3
_WORDS = {
    "folder": "the cache is in another folder",
    "entry": "its entry is gone or damaged, though its key is the same",
    "no-backward": "nothing. AOTAutograd stores a training graph only once its backward has run, "
    "and this one's backward was never run",
    "entry-or-backward": "nothing. Either its entry is gone, or its backward was never run and so "
    "AOTAutograd did not store it",
    "graph": "the same traced operations have been lowered to another graph, so a constant tensor, "
    "a decomposition or a custom operator has changed",
    "unknown": "jitlab could not tell",
}
_ON = {"force_disable_caches": "False", "fx_graph_cache": "True", "enable_autograd_cache": "True"}


def rule(report: Report) -> Iterator[Finding]:
    """Graphs that missed for one reason share a finding."""
    barred: dict[str, tuple[CacheLookup, list[Graph]]] = {}
    missed: dict[str, tuple[list[CacheChange], list[Graph]]] = {}
    for graph in report.graphs:
        if graph.cache is None or graph.failed:
            continue
        if lookup := _obstacle(graph.cache.lookups):
            barred.setdefault(repr(lookup), (lookup, []))[1].append(graph)
        if changes := graph.cache.changes:
            missed.setdefault(repr(changes), (changes, []))[1].append(graph)
    yield from (_barred(lookup, graphs, report) for lookup, graphs in barred.values())
    yield from (_missed(changes, graphs, report) for changes, graphs in missed.values())


def _obstacle(lookups: list[CacheLookup]) -> CacheLookup | None:
    """What bars Inductor's cache bars AOTAutograd's too, so it is the one to tell."""
    found = [each for each in lookups if each.state in ("bypass", "off")]
    return max(found, key=lambda e: (e.cache == "Inductor", bool(e.settings)), default=None)


def _finding(severity: Severity, message: str, graphs: list[Graph]) -> Finding:
    evidence = Evidence("timing", graphs[0].id)
    return Finding("cache-miss", severity, message, graphs[0].location, evidence=evidence)


def _names(graphs: list[Graph]) -> str:
    return listed([f"`{name}`" for name in dict.fromkeys(graph.function for graph in graphs)])


def _barred(lookup: CacheLookup, graphs: list[Graph], report: Report) -> Finding:
    settings = " or ".join(f"`{name}`" for name in lookup.settings)
    is_inductors = lookup.cache == "Inductor"
    is_partial = not is_inductors and any(graph.backend == "inductor" for graph in graphs)
    again = "AOTAutograd traces" if is_partial else "torch compiles"
    spared = cost_of_misses(graphs, only="AOTAutograd" if is_partial else "")
    cost = f"so {again} {_names(graphs)} again at every start"
    if lookup.state == "off":
        by = f" by {settings}" if settings else ""
        finding = _finding("info", f"{lookup.cache}'s disk cache is off{by}, {cost}.", graphs)
        finding.cost = spared
        values = {name: _ON[name.rpartition(".")[2]] for name in lookup.settings}
        finding.remedies = [setting(values)] if values else []
        return finding
    message = f"{lookup.cache}'s disk cache is bypassed, {cost}."
    if settings:
        message += f" The cause is {settings}."
    elif lookup.location:
        message += f" The cause is {quoted(report.source_line(lookup.location), 'this line')}."
    message += f" Its reason: {sentence(lookup.reason).rstrip('.')}."
    finding = _finding("warning" if is_inductors else "info", message, graphs)
    finding.location, finding.cost = lookup.location or finding.location, spared
    finding.remedies = list(_for_bypass(lookup, graphs[0].backend))
    return finding


def _for_bypass(lookup: CacheLookup, backend: str) -> Iterator[Remedy]:
    name = next(iter(lookup.settings), "")
    if name.endswith(("_pass", "_passes")):
        base = "CustomSchedulerPass" if "fusion" in name else "CustomGraphPass"
        yield Remedy(
            f"Make the pass a `torch._inductor.custom_graph_pass.{base}` whose `uuid()` changes "
            "with its code, as `get_hash_for_files((__file__,))` of that module does."
        )
    elif name.endswith(("freezing", "constant_folding")):
        yield setting(
            {name: "False"}, alters="Weights are then not folded, so calls may be slower."
        )
    elif name:
        yield Remedy(f"Leave `{name}` at its default.")
    elif lookup.location and backend == "inductor":
        yield Remedy(
            "Wrap the call in a `torch.library.custom_op`, which can be cached, or write it with "
            "torch's own operations."
        )


def _missed(changes: list[CacheChange], graphs: list[Graph], report: Report) -> Finding:
    told = [_words(change, report) for change in changes[:_MOST_TOLD]]
    told += [f"and {len(changes) - _MOST_TOLD} more"] if changes[_MOST_TOLD:] else []
    is_partial = all(graph.cache and graph.cache.state == "partial" for graph in graphs)
    message = (
        f"The last start compiled {_names(graphs)} too, but the disk caches served "
        f"{'only a part' if is_partial else 'none'} of it. What differs: {'; '.join(told)}."
    )
    # A miss depends on what this machine ran before, so it is only info, and fails no gate.
    finding = _finding("info", message, graphs)
    finding.location = next(filter(None, (c.location for c in changes)), finding.location)
    finding.remedies, finding.cost = list(_for_miss(changes)), cost_of_misses(graphs)
    return finding


def _words(change: CacheChange, report: Report) -> str:
    name, before, now, at = change.name, change.before, change.now, change.location
    line = f"{at} ({quoted(report.source_line(at), '')})".removesuffix(" ()")
    match change.kind:
        case "setting" | "version" | "size":
            is_code = change.kind == "size" or "." in name or "_" in name
            subject = f"`{name}`" if is_code else name
            return f"{subject} is {now}, and was {before}" if now else f"{subject} has changed"
        case "range":
            return f"`{name}` is {now}, and the graph stored for {before} does not fit that"
        case "inputs":
            new = f", such as `{name}`" if name else ""
            return f"it reads {now} tensors{new}, and read {before}"
        case "line":
            return f"{line} has changed"
        case "removed-line":
            return f"a line after {line} is gone" if at else "its first line is gone"
        case "value" if name:
            return f"`{name}` has another value"
        case "value" if at:
            return f"{line} is the same, but traces to other operations"
        case "value":
            return "the same lines trace to another graph, so a value or their order has changed"
        case "not-stored":
            return f"the last start did not use {name}'s cache"
    return _WORDS[change.kind]


def _for_miss(changes: list[CacheChange]) -> Iterator[Remedy]:
    kinds = {change.kind for change in changes}
    settings = [change for change in changes if change.kind == "setting"]
    if values := {c.name: c.before for c in settings if c.before and ".config." in c.name}:
        yield setting(values, " as at the last start, unless the change is meant")
    elif settings:
        yield Remedy("Give every start the same settings, unless the change is meant.")
    if any(change.kind == "size" and change.name.endswith(".shape") for change in changes):
        yield Remedy(
            "If the size varies from start to start, call `torch._dynamo.mark_dynamic` on it "
            "before the first call. One entry then serves all sizes from 2 up."
        )
    if kinds & {"folder", "entry", "entry-or-backward"}:
        yield KEEP_THE_CACHE
    if kinds & {"no-backward", "entry-or-backward"}:
        yield Remedy("If you need no gradient, make the call under `torch.no_grad()`.")
