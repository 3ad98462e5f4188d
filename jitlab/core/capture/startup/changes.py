"""Why a cache missed: how a compile differs from that of the same code at the last start."""

from collections.abc import Iterable, Iterator

from jitlab.core.capture.compile_log import CompileLog
from jitlab.core.capture.startup.fingerprint import BACKEND, MODES, Fingerprint, Subject
from jitlab.core.report.startup import CacheChange, ChangeKind
from jitlab.core.source.locations import place
from jitlab.core.torch_api.cache_records import ALL_SETTINGS, GRAPH_COMPONENT, VERSIONS, Component

_MOST_COMPARED = 16
_MOST_CHANGES = 20


def pair(compiled: CompileLog, subject: Subject, unpaired: list[Fingerprint]) -> None:
    """Take the nearest of the last start's compiles out of `unpaired`, and note what differs.

    Each is taken once. So a further version of a function, or a cell that is edited and run again,
    is new code, and no miss on old code.
    """
    now = subject.fingerprint
    same = [each for each in unpaired if each.keys == now.keys]
    same = [each for each in same if each.symbols == now.symbols] or same
    compared = [(old, _differences(old, subject)) for old in same or unpaired[:_MOST_COMPARED]]
    if compared:
        old, changes = min(compared, key=lambda each: len(each[1]))
        unpaired.remove(old)
        # Nothing that differs can have caused a miss if the keys are the same.
        found = changes[:_MOST_CHANGES] if changes and not same else _others(old, subject, compiled)
        compiled.cache.changes, compiled.report = found, None


def _differences(old: Fingerprint, subject: Subject) -> list[CacheChange]:
    now = subject.fingerprint
    if old.torch_version != now.torch_version:
        # Another torch has other settings and traces other graphs, which is all a consequence.
        return [CacheChange("version", "torch", old.torch_version, now.torch_version)]
    found = list(_settings(old.settings, now.settings))
    if backend := [each for each in found if each.name == BACKEND]:  # So has another backend.
        return backend
    is_named = any(each.name not in MODES for each in found)
    parts = _settings(old.components, now.components)
    found += [each for each in parts if not (is_named and each.name == ALL_SETTINGS)]
    found += _sizes(old, subject)
    if old.wiring != now.wiring:
        found += _values(old, subject)
        # A new size, value or mode changes the operations of the lines that read it.
        is_explained = any(each.kind in ("size", "value") or each.name in MODES for each in found)
        found += list(_edits(old, subject)) or ([] if is_explained else _unedited(old, subject))
    return found


def _settings(old: dict[str, Component], now: dict[str, Component]) -> Iterator[CacheChange]:
    for name in (name for name in now if name in old and old[name].digest != now[name].digest):
        if name in VERSIONS:
            yield CacheChange("version", VERSIONS[name])
        elif name != GRAPH_COMPONENT:
            values = old[name].text, now[name].text
            yield CacheChange("setting", name, *(values if all(values) else ()))


def _sizes(old: Fingerprint, subject: Subject) -> Iterator[CacheChange]:
    inputs = subject.fingerprint.inputs
    earlier = old.inputs
    if len(inputs) == len(earlier) and inputs.keys() != earlier.keys():  # Some were renamed.
        earlier = dict(zip(inputs, earlier.values(), strict=True)) | earlier
    for key in (key for key in inputs if key in earlier):
        before, now = earlier[key], inputs[key]
        changed = [f for f in now if now[f] and before.get(f) and now[f] != before[f]]
        for fact in changed:
            if fact != "stride()" or "shape" not in changed:
                yield CacheChange("size", f"{subject.name(key)}.{fact}", before[fact], now[fact])


def _values(old: Fingerprint, subject: Subject) -> list[CacheChange]:
    """The guarded values that differ. They are placed at the first line that traces otherwise."""
    now = subject.fingerprint.values
    at = next((place(subject.lines[line]) for line in _retraced(old, subject)), None)
    changed = (key for key in now if old.values.get(key, now[key]) != now[key])
    return [CacheChange("value", subject.name(key), location=at) for key in changed]


def _edits(old: Fingerprint, subject: Subject) -> Iterator[CacheChange]:
    """The new lines that make operations, and else the lines before those that are gone."""
    before, now = old.operations, subject.fingerprint.operations
    new = [line for line in now if line not in before and line not in old.source]
    gone = [line for line in before if line not in now and line not in subject.lines]
    # A line that makes what a vanished one made has only new names.
    reworded = {before[line] for line in gone} & {now[line] for line in new}
    if edited := [line for line in new if now[line] not in reworded]:
        yield from _at("line", edited, subject)
    elif removed := [line for line in gone if before[line] not in reworded]:
        earlier = list(before)[: list(before).index(removed[0])]
        kept = [subject.lines[line] for line in earlier if line in now]
        yield CacheChange("removed-line", location=place(kept[-1]) if kept else None)
    elif not _retraced(old, subject):  # The same operations have other operands.
        yield from _at("line", new, subject)


def _retraced(old: Fingerprint, subject: Subject) -> list[str]:
    """The lines that are as they were, but make other operations or have begun to make some."""
    return [
        line
        for line, made in subject.fingerprint.operations.items()
        if old.operations.get(line, "" if line in old.source else made) != made
    ]


def _unedited(old: Fingerprint, subject: Subject) -> list[CacheChange]:
    """The graph differs, though no line that makes an operation has been edited."""
    now = subject.fingerprint
    others = [line for line in subject.lines if line in now.source and line not in old.source]
    found = [*_at("line", others, subject), *_at("value", _retraced(old, subject)[:1], subject)]
    if len(now.inputs) != len(old.inputs):
        added = next((subject.name(key) for key in now.inputs if key not in old.inputs), "")
        found.insert(0, CacheChange("inputs", added, str(len(old.inputs)), str(len(now.inputs))))
    return found or [CacheChange("value")]


def _at(kind: ChangeKind, lines: Iterable[str], subject: Subject) -> list[CacheChange]:
    return [CacheChange(kind, location=place(subject.lines[line])) for line in lines]


def _others(old: Fingerprint, subject: Subject, compiled: CompileLog) -> list[CacheChange]:
    """Why the same operations missed under the same settings."""
    now, lookups = subject.fingerprint, compiled.cache.lookups
    missed = [each for each in lookups if each.lookup.state == "miss"]
    moved = (key for key in now.symbols if old.symbols.get(key) not in (None, now.symbols[key]))
    sizes = [CacheChange("range", subject.name(k), old.symbols[k], now.symbols[k]) for k in moved]
    if old.folder != now.folder:
        return [CacheChange("folder")]
    if any(each.failed_guard for each in missed):
        return sizes or [CacheChange("unknown")]
    if unasked := [each.lookup.cache for each in missed if each.lookup.cache not in old.keys]:
        return [CacheChange("not-stored", unasked[0])]
    if all(old.keys.get(cache, key) == key for cache, key in now.keys.items()):
        return _no_entry(compiled)
    graphs = {each.components.get(GRAPH_COMPONENT) for each in (old, now)}
    if len(graphs - {None}) > 1:
        return [CacheChange("graph")]
    # AOTAutograd's key holds the names of the variables.
    renamed = [line for line in now.operations if line not in old.operations]
    return _at("line", renamed, subject) or sizes or [CacheChange("unknown")]


def _no_entry(compiled: CompileLog) -> list[CacheChange]:
    """Why the very keys of the last start have missed."""
    states = {(each.lookup.cache, each.lookup.state) for each in compiled.cache.lookups}
    if any(state == "bypass" for _, state in states):  # It cannot be stored, as the bypass tells.
        return []
    if ("Inductor", "miss") in states or all(g.stage != "backward" for g in compiled.graphs.aten):
        return [CacheChange("entry")]
    # Only a hit of Inductor's shows that the cache has not been emptied.
    return [CacheChange("no-backward" if ("Inductor", "hit") in states else "entry-or-backward")]
