"""The guard tree that torch prints, in plain words."""

import ast
import re
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from jitlab.core.capture.parse.global_state import read_settings
from jitlab.core.capture.parse.source_names import Names
from jitlab.core.report import Guard, Location

_MANAGER = re.compile(r"GuardManager: source=(.*?), (?:accessed_by|type)=")
_CHECK = re.compile(r"[| ]*\+- ([A-Z_]+): (.*)")
_REMARK = re.compile(r"""((?:'[^']*'|"[^"]*"|[^#])*?)\s*(?: # (.*)|\(HINT: .*)?$""", re.DOTALL)
_PLACE = re.compile(r"(?:^|# )([^#]+?):(\d+) in \S+")
_SCOPED = re.compile(r"[LG]\['[^']+'\](?:\.\w+(?:\(\))?|\[[^\[\]]*\])*")
TENSOR = re.compile(
    r"check_tensor\((?P<source>.+), (?P<type>[\w.]+), DispatchKeySet\((?P<device>\w*).*?\), "
    r"torch\.(?P<dtype>\w+), device=(?P<index>\w+), requires_grad=(?P<grad>\w+), "
    r"size=(?P<size>\[.*?\]), stride=(?P<stride>\[.*?\])\)"
)
_TYPE = r"(?:, type=<\w+ '(?:[\w.<>]*\.)?(?P<type>\w+)'.*)?"

# The first pattern that fits gives the words, and how likely the guard is to fail (0 is most).
_WORDING = [
    (re.compile(pattern), words, rank)
    for pattern, words, rank in [
        (r"___check_global_state.*", "grad mode, autocast and the other global settings are as "
         "they were", 1),
        (r"___check_torch_function_mode_stack.*", "the same torch function modes are active", 6),
        (r".*CURRENT_DEVICE == (?P<v>.*)", "the default device is {v}", 5),
        (r".*top_saved_tensors_hooks.*", "the same saved-tensor hooks are active", 6),
        (rf"___check_type_id\(.*\){_TYPE}", "`{source}` has type `{type}`", 4),
        (r"___check_obj_id\(.*\.__code__, \d+\).*", "`{owner}` has the same code", 5),
        (rf"___check_obj_id\(.*\){_TYPE}", "`{source}` is the very same object", 4),
        (r"check_no_aliasing\((?P<v>.*)\)", "these are all different tensors: `{v}`", 3),
        (r"check_overlapping\(.*", "the inputs overlap in memory as they did", 3),
        (r"not ___dict_contains\((?P<v>.+?), .*\.__dict__\)", "`{owner}` has no attribute {v} of "
         "its own", 7),
        (r"not ___dict_contains\((?P<v>.+?), .*", "`{source}` has no key {v}", 6),
        (r"___dict_contains\((?P<v>.+?), .*", "`{source}` has the key {v}", 4),
        (r"___dict_version\(.*", "`{source}` has not been changed", 4),
        (r"hasattr\(.*'_dynamo_\w+'\) == False.*", "`{source}` has no `mark_dynamic` marks", 8),
        (r"(?:not hasattr\(.*, (?P<v>'\w+')\)|hasattr\(.*, (?P<w>'\w+')\) == False)",
         "`{source}` has no attribute {v}{w}", 6),
        (r"hasattr\(.*, (?P<v>'\w+')\).*", "`{source}` has the attribute {v}", 5),
        (r"list\(.*keys\(.*\)\) == (?P<v>.*)", "`{source}` has the keys {v}", 3),
        (r"len\(.*\) == (?P<v>\d+)", "`{source}` has length {v}", 3),
        (r"not (?P<v>[^ ]+)", "`{v}` is empty", 3),
        (r"(?P<a>\S+) is not None", "`{a}` is not None", 2),
        (r"(?P<a>\S+) is None", "`{a}` is None", 2),
        (r"(?P<a>\S+) is (?P<v>\S+)", "`{a}` and `{v}` are the same object", 5),
        (r"(?P<v>-?\d+) <= (?P<a>[^<>=]+) <= (?P<w>\d+)", "`{a}` is from {v} to {w}", 1),
        (r"(?P<v>-?\d+) <= (?P<a>[^<>=]+)", "`{a}` is at least {v}", 1),
        (r"(?P<a>[^<>=]+) <= (?P<v>-?\d+)", "`{a}` is at most {v}", 1),
        (r"(?P<a>[^<>=]+?) == (?P<v>.+)", "`{a}` is `{v}`", 1),
        (r"(?P<a>[^<>=]+?) != (?P<v>.+)", "`{a}` is not `{v}`", 1),
        (r"(?P<v>.*)", "`{v}` holds", 4),
    ]
]  # fmt: skip
_USUAL_SETTINGS = ("grad mode", "autocast")
_GROUP_RANK = {"argument": 0, "global": 1, "module": 1, "torch": 4}

Locate = Callable[[str, "Remark"], Location | None]
"""Finds the line behind a guard from its source and torch's remark."""


class Remark(NamedTuple):
    """What torch says after a guard's code. It cuts the start off the file's name."""

    file_end: str = ""
    line: int = 0
    by_chance: bool = False
    """The guard ties two sizes that only happened to be equal."""


class PrintedGuard(NamedTuple):
    """One line of the tree."""

    kind: str
    source: str
    code: str
    remark: Remark


def split_remark(text: str) -> tuple[str, Remark]:
    found = _REMARK.match(text)
    assert found is not None
    place = _PLACE.search(found[2] or "")
    remark = Remark(place[1], int(place[2])) if place else Remark()
    code = re.sub(r"\b(dict|list|tuple)\.__len__\(", "len(", found[1].strip())
    return code, remark._replace(by_chance="duck sizing" in text)


def printed_guards(tree: str, kinds: Collection[str] = ()) -> Iterator[PrintedGuard]:
    """The guards of the given `kinds`, or all of them."""
    source = ""
    for line in tree.split("\n"):
        if (check := _CHECK.match(line)) and (not kinds or check[1] in kinds):
            code, remark = split_remark(check[2])
            # The checks that come last, on sizes and aliasing, belong to no one value.
            scoped = _SCOPED.search(code) if line.startswith("+") else None
            yield PrintedGuard(check[1], scoped[0] if scoped else source, code, remark)
        elif manager := _MANAGER.search(line):
            source = manager[1]


def read_guards(tree: str, names: Names, locate: Locate) -> list[Guard]:
    """The likeliest to fail come first."""
    ranked: dict[tuple[str, str], tuple[int, Guard]] = {}
    for check in printed_guards(tree):
        source, code = names.plain(check.source), names.plain(check.code)
        text, rank = _words(check, source, code)
        if (source, text) in ranked:  # Several checks can say one thing.
            ranked[source, text][1].code += f" and {check.code}"
            continue
        group = names.group(check.source) if check.source else "torch"
        if check.source:
            rank += _GROUP_RANK[group] + 2 * (check.kind == "TENSOR_MATCH" and group == "module")
        location = locate(check.source, check.remark)
        guard = Guard(source or "torch", check.kind, text, check.code, group, location)
        guard.settings = read_settings(check.code)
        if shown := [f"{n} is {guard.settings[n]}" for n in _USUAL_SETTINGS if n in guard.settings]:
            guard.text = f"{', '.join(shown)}, and the other global settings are as they were"
        ranked[source, text] = rank, guard
    return [guard for _, guard in sorted(ranked.values(), key=lambda pair: pair[0])]


def _words(check: PrintedGuard, source: str, code: str) -> tuple[str, int]:
    if tensor := TENSOR.match(check.code):
        return f"`{source}` is {_tensor_words(tensor)}", 0
    pattern, words, rank = next(entry for entry in _WORDING if entry[0].fullmatch(code))
    found = pattern.fullmatch(code)
    assert found is not None
    owner = re.sub(r"\.__(code|dict)__$", "", source)
    parts = {"type": "the same", **{k: v for k, v in found.groupdict().items() if v}}
    return words.format_map({"v": "", "w": "", "source": source, "owner": owner, **parts}), rank


def _tensor_words(tensor: re.Match[str]) -> str:
    sizes, strides = ast.literal_eval(tensor["size"]), ast.literal_eval(tensor["stride"])
    kind = "tensor" if tensor["type"] == "Tensor" else tensor["type"]
    device = tensor["device"].lower() + (f":{tensor['index']}" if tensor["index"].isdigit() else "")
    article = "an" if tensor["dtype"].startswith("i") else "a"
    layout = "" if _is_contiguous(sizes, strides) else f", strides {_listed(strides)}"
    grad = "requires grad" if tensor["grad"] == "True" else "no grad"
    return (
        f"{article} {tensor['dtype']} {kind} of shape {_listed(sizes)}{layout}, on {device}, {grad}"
    )


def _listed(numbers: list[int | None]) -> str:
    return f"[{', '.join('any' if each is None else str(each) for each in numbers)}]"


def _is_contiguous(sizes: list[int | None], strides: list[int | None]) -> bool:
    step: int | None = 1
    for size, stride in zip(reversed(sizes), reversed(strides), strict=False):
        if stride != step and size != 1:
            return False
        step = None if size is None or step is None else step * size
    return True
