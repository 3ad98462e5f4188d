"""Dynamo's names for values, turned back into the ones that the user wrote."""

import functools
import re
from dataclasses import dataclass, field

from jitlab.core.report.guards import GuardGroup

SOURCE = r"""(?:[LG]\['[^']+'\]|[A-Za-z_]\w*)(?:\.\w+(?:\(\))?|\[[^\[\]]*\])*"""
"""The pattern of a simple source: a variable, then attributes and items."""

UNNAMED = r"_*stack\d+"
"""The pattern of a value that was on Python's stack at a graph break."""

_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"G\['__builtins_dict_\w*'\]\['(\w+)'\]", r"\1"),
        (r"\b[LG]\['([^']+)'\]", r"\1"),
        (r"__import___main__\.|__import_(?=\w)", ""),
        (r"(?<=\w)_dot_(?=\w)", "."),
        (r"\._compiled_call_impl\.func\.\w+\.__closure__\[0\]\.cell_contents\(\)", ""),
        (r"\._torchdynamo_inline|\._orig_mod", ""),
        (r"\.__dict__\['(\w+)'\]", r".\1"),
        (r"\._(?:modules|parameters|buffers)\['(\d+)'\]", r"[\1]"),
        (r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1"),
        (r"(?<![\w.])(\S+)\[list\(dict\.keys\(\1\)\)\[(\d+)\]\]", r"list(\1.values())[\2]"),
        (r"___as_tensor\((\S+?)\)\.item\(\)|___(?:as_tensor|from_numpy)\((\S+?)\)", r"\1\2"),
        (r"dict\(type\((\S+?)\)(?:\.__mro__\[\d+\])?\.__dict__\)\['(\w+)'\]", r"type(\1).\2"),
        (r"list\(dict\.keys\((\S+?)\)\)\[", r"list(\1)["),
        (r"\.size\(\)\[", ".shape["),
    ]
]
_TORCH = re.compile(r"G\['(__import_(?!__main__)|__builtins|torch'|F'|nn')")
_MODULE_PARTS = re.compile(r"\._(modules|parameters|buffers|forward_\w*hooks|backward_\w*hooks)")


def is_part_of(source: str, whole: str) -> bool:
    """Whether the value at `source` is that at `whole`, or is reached through it."""
    part, outer = _unaliased(source), _unaliased(whole)
    return part == outer or part.startswith((f"{outer}.", f"{outer}["))


@functools.lru_cache(maxsize=1 << 14)
def _rewritten(code: str) -> str:
    """Each version of a frame has mostly the same guards."""
    for pattern, replacement in _REWRITES:
        code = pattern.sub(replacement, code)
    return code


@functools.lru_cache(maxsize=4096)
def _unaliased(source: str) -> str:
    return Names().plain(source)


@dataclass
class Names:
    """How the variables of one compiled frame are known to the user."""

    aliases: dict[str, str] = field(default_factory=dict)
    """Such as {"self": "net", "args[0]": "x"}."""
    modules: set[str] = field(default_factory=set)
    """The variables that hold an `nn.Module`. A decorator's `args[0]` may be one."""
    captured: set[str] = field(default_factory=set)
    """The variables of an enclosing function, which Dynamo counts as locals."""
    computed: set[str] = field(default_factory=set)
    """In the code after a graph break, the variables that the code before it has made."""

    def plain(self, code: str) -> str:
        code = _rewritten(code)
        if self.aliases:
            known = rf"(?<![\w.'\"])({'|'.join(map(re.escape, self.aliases))})(?!\w)"
            code = re.sub(known, lambda found: self.aliases[found[1]], code)
        return re.sub(rf"\b{UNNAMED}\b", "(an unnamed value)", code)

    def group(self, source: str) -> GuardGroup:
        root = re.search(r"\b([LG])\['([^']+)'\]", source) or re.match(r"()(\w+)", source)
        if root is None or _TORCH.search(source):
            return "torch"
        variable = root[2] + ("[0]" if source.startswith("[0]", root.end()) else "")
        if not self.modules.isdisjoint([root[2], variable]) or _MODULE_PARTS.search(source):
            return "module"
        return "global" if root[1] == "G" or root[2] in self.captured else "argument"
