"""What the disk caches did for a graph, and what lay behind a bypass."""

from msgspec.structs import replace

from jitlab.core.capture.compile_log import CompileLog
from jitlab.core.report import Graph
from jitlab.core.report.startup import CacheLookup, DiskCache
from jitlab.core.torch_api.cache_records import (
    AUTOGRAD_CACHE,
    SWITCHES,
    operation_behind,
    settings_behind,
)


def disk_cache_of(compiled: CompileLog, graph: Graph) -> DiskCache | None:
    """A graph has none if its backend asks no cache."""
    lookups = [_explained(each.lookup, compiled, graph) for each in compiled.cache.lookups]
    asks_autograd = any(each.cache == "AOTAutograd" for each in lookups)
    if AUTOGRAD_CACHE in compiled.cache.switched_off and lookups and not asks_autograd:
        lookups.insert(0, CacheLookup("AOTAutograd", "off", settings=[AUTOGRAD_CACHE]))
    if any(each.cache == "AOTAutograd" and each.state == "miss" for each in lookups):
        # To precompile, AOTAutograd keeps Inductor's output in its own entry.
        lookups = [each for each in lookups if each.state != "off" or each.settings]
    if not lookups:
        return None
    states = {each.state for each in lookups}
    cache = DiskCache("hit" if states == {"hit"} else "partial", lookups)
    if "hit" not in states:
        cache.state = "miss" if "miss" in states else "off" if "off" in states else "bypass"
    cache.changes = compiled.cache.changes if "miss" in states else []
    return cache


def _explained(lookup: CacheLookup, compiled: CompileLog, graph: Graph) -> CacheLookup:
    if lookup.state == "off":
        # A log does not hold the `options` of a compile, but AOTAutograd's bypass may name one.
        reasons = (each.lookup.reason for each in compiled.cache.lookups)
        named = [name for reason in reasons for name in settings_behind(reason) if name in SWITCHES]
        switches = [name for name in compiled.cache.switched_off if name != AUTOGRAD_CACHE]
        return replace(lookup, settings=switches or named)
    lookup = replace(lookup, settings=lookup.settings or settings_behind(lookup.reason))
    if name := operation_behind(lookup.reason):
        nodes = (node for stage in graph.stages.values() for node in stage.all_nodes())
        # A function that is no operator is printed with its module's name joined to its own.
        calls = (node for node in nodes if node.op.startswith("call") and _is(node.target, name))
        lookup.location = next((node.location for node in calls), None)
    return lookup


def _is(target: str, name: str) -> bool:
    return target == name or target.endswith((f".{name}", f"_{name}"))
