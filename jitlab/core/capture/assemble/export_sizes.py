"""The sizes of an export's inputs: what was declared, what came of it, and which line did that."""

import re
from collections.abc import Iterator, Mapping

from jitlab.core.capture.compile_log import CompileLog
from jitlab.core.capture.parse.exported_programs import read_range, read_ranges
from jitlab.core.report import Location, Shape
from jitlab.core.report.exports import Dimension, SizeCondition
from jitlab.core.source.locations import Frame, culprit_of, locate, text_at
from jitlab.core.torch_api.facts import ExampleInput

SYMBOL = re.compile(r"\b[su]\d+\b")
_BRANCH = re.compile(r"^\s*(if|elif|while|assert)\b|\bif\b.*\belse\b")
_EQUAL_SYMBOLS = re.compile(r"Eq\((s\d+), (s\d+)\)")
_RELATIONS = {"Eq": "==", "Ne": "!="}


class Sizes:
    """`shapes` has those that the user's inputs ended up with. A failed export has none."""

    def __init__(self, compiled: CompileLog, shapes: Mapping[str, Shape]) -> None:
        assert compiled.export is not None
        self._compiled, self._export = compiled, compiled.export
        plain = compiled.frame.names.plain
        self._symbols = {plain(s.source): s for s in compiled.graphs.symbols if s.source}
        self._pins = {plain(source): stack for source, stack in compiled.guards.pinned.items()}
        self._share_pins()
        self._ranges = {s.name: read_range(s.bounds) for s in self._symbols.values() if s.bounds}
        self._ranges |= read_ranges(self._export.contract)
        examples = {each.name: each for each in self._export.inputs}
        own = {name: each.sizes for name, each in examples.items() if each.sizes is not None}
        self.dimensions = [
            self._dimension(examples.get(name) or ExampleInput(name), axis, size or 0)
            for name, shape in (shapes or own).items()
            for axis, size in enumerate(shape)
        ]
        if not (shapes or own):
            self.dimensions = [*self._dimensions_of_symbols()]
        self._names = {symbol.name: source for source, symbol in reversed(self._symbols.items())}
        for each in reversed(self.dimensions):
            symbols = SYMBOL.findall(str(each.size) if shapes else self.symbol_of(each))
            roots = re.findall(r"[A-Za-z_]\w*", each.declared)
            if len(symbols) == len(roots) == 1 and each.declared != "dynamic":
                self._names[symbols[0]] = roots[0]
            elif symbols == [each.size] and not self._names.get(symbols[0], "").isidentifier():
                self._names[symbols[0]] = each.name
        self.symbolic_sizes = {each.name: each.size for each in self.dimensions}
        for each in self.dimensions:
            each.size = self.worded(each.size)

    def _share_pins(self) -> None:
        """The line that fixes one of some equal sizes fixes all, though torch names that one."""
        equals = {symbol.name: {source} for source, symbol in self._symbols.items()}
        for equality in filter(None, map(_EQUAL_SYMBOLS.fullmatch, self._export.guards)):
            joined = equals.get(equality[1], set()) | equals.get(equality[2], set())
            equals |= {self._symbols[source].name: joined for source in joined}
        for source, stack in reversed(list(self._pins.items())):
            if symbol := self._symbols.get(source):
                self._pins |= dict.fromkeys(equals[symbol.name], stack)

    def _dimension(self, given: ExampleInput, axis: int, size: int | str) -> Dimension:
        found = Dimension(f"{given.name}.shape[{axis}]", size)
        symbol = self._symbols.get(found.name)
        if given.declared and self._export.was_watched:
            found.declared = given.declared[axis]
        elif symbol:
            found.declared = "dynamic"
        logged = int(symbol.example) if symbol and symbol.example.isdigit() else None
        found.example = given.sizes[axis] if given.sizes else logged
        if isinstance(size, str):
            found.low, found.high = self._ranges.get(size, (None, None))
        if stack := self._pins.get(found.name):
            found.location, found.culprit = self.lines(stack)
        return found

    def _dimensions_of_symbols(self) -> Iterator[Dimension]:
        """A log that has no graph still tells of the sizes that began as symbols."""
        for source, symbol in self._symbols.items():
            if found := re.fullmatch(r"(.+)\.shape\[(\d+)\]", source):
                is_fixed = source in self._pins and symbol.example.isdigit()
                size = int(symbol.example) if is_fixed else symbol.name
                yield self._dimension(ExampleInput(found[1]), int(found[2]), size)

    def symbol_of(self, dimension: Dimension) -> str:
        """The symbol that it began as."""
        symbol = self._symbols.get(dimension.name)
        return symbol.name if symbol else ""

    def lines(self, stack: tuple[Frame, ...]) -> tuple[Location | None, Location | None]:
        """The user's line and the line at fault, unless the stack ends outside of the model."""
        callers = self._compiled.frame.stack[:-1]
        culprit = culprit_of(stack)
        if culprit is None or (callers and culprit == culprit_of(callers)):
            return None, None
        return locate([*callers, *stack]), culprit

    def worded(self, size: int | str) -> int | str:
        """A size or a condition, with the user's names for its symbols."""
        if isinstance(size, int):
            return size
        return SYMBOL.sub(lambda symbol: self._names.get(symbol[0], symbol[0]), as_python(size))

    def conditions(self) -> Iterator[SizeCondition]:
        """Those on the sizes that stayed open. The rest are settled, or are asserted as it runs."""
        still_open = {s for size in self.symbolic_sizes.values() for s in SYMBOL.findall(str(size))}
        for code, guard in self._export.guards.items():
            symbols = set(SYMBOL.findall(code))
            if not symbols or not symbols <= still_open:
                continue
            found = SizeCondition(str(self.worded(code)), "inductor")
            if not guard.in_build:
                found.location, found.culprit = self.lines(guard.stack)
                found.by = "branch" if _BRANCH.search(self._text(found.culprit)) else "tracing"
            yield found

    def _text(self, location: Location | None) -> str:
        if location is None:
            return ""
        kept = self._compiled.frame.lines.get(location.file, {}).get(location.line)
        return text_at(location) if self._export.inputs or kept is None else kept


def as_python(code: str) -> str:
    """SymPy's `Eq(Mod(s0, 2), 0)` as `s0 % 2 == 0`."""
    code = re.sub(r"(?:Python)?Mod\((\w+), (\w+)\)", r"\1 % \2", code)
    if found := re.fullmatch(r"(Eq|Ne)\((.*)\)", code):
        depth = 0
        for index, character in enumerate(found[2]):
            depth += (character == "(") - (character == ")")
            if character == "," and depth == 0:
                return f"{found[2][:index]} {_RELATIONS[found[1]]}{found[2][index + 1 :]}"
    return code
