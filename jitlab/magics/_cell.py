"""Runs the body of a `%%jit` cell as IPython would, compiling its targets as they are bound."""

import argparse
import ast
import builtins
import contextlib
import functools
import importlib
import inspect
import io
import re
import sys
import tokenize
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from IPython.display import display

from jitlab.core import api
from jitlab.core.capture.journal import Journal, report_of
from jitlab.core.capture.listener import listener
from jitlab.core.capture.live.exports import keep_with_exported
from jitlab.core.errors import UsageError
from jitlab.core.feed import Feed
from jitlab.core.observers import OBSERVERS
from jitlab.core.report import LeftAlone, Location, Report
from jitlab.core.source import cells, locations
from jitlab.core.targets import inner_calls
from jitlab.core.targets.adopted import Adopted
from jitlab.core.torch_api.entrances import Entrance
from jitlab.core.torch_api.options import backend_names, check_options
from jitlab.core.trials.recording.recorder import CallRecorder
from jitlab.magics import _rerun_diff, _session
from jitlab.magics._bindings import CALLBACK, announce_bindings
from jitlab.magics._cell_repair import CellRepair
from jitlab.magics._plain_compiles import PlainCompiles
from jitlab.magics._selection import Selection

_COMPILE_OPTIONS = ("backend", "mode", "dynamic", "fullgraph", "options", "guard_hooks", "settings")


def compile_options(arguments: argparse.Namespace, namespace: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `jit` that a `%%jit` line gives."""
    given = {name: getattr(arguments, name) for name in _COMPILE_OPTIONS}
    options = {name: value for name, value in given.items() if value is not None}
    if "options" in options:
        options["options"] = dict(options["options"])
    if "settings" in options:
        options["settings"] = {k: _with_functions(v, namespace) for k, v in options["settings"]}
    backend = options.get("backend")
    if backend not in backend_names() and callable(namespace.get(str(backend))):
        options["backend"] = namespace[str(backend)]
    check_options(options)
    return options


def _with_functions(value: Any, namespace: dict[str, Any]) -> Any:
    """A setting such as `{print, warnings.warn}` names functions, whose modules need no import."""
    if not (isinstance(value, str) and re.fullmatch(r"\{[\w., ]+\}", value)):
        return value
    found = set()
    for name in re.findall(r"[\w.]+", value):
        root, *path = name.split(".")
        known = namespace.get(root) or getattr(builtins, root, None)
        try:
            found.add(functools.reduce(getattr, path, known or importlib.import_module(root)))
        except (ImportError, AttributeError) as error:
            raise UsageError(f"%%jit --set: there is no `{name}`: {error}.") from None
    return found


class CellRun:
    """One run of a cell. Whatever can be wrong with the request is found before any of it runs."""

    def __init__(self, shell: Any, arguments: argparse.Namespace, line: str, body: str) -> None:
        self.shell, self.arguments = shell, arguments
        self.options = compile_options(arguments, shell.user_ns)
        if arguments.fix and arguments.compiled_autograd:
            raise UsageError("`--fix` cannot try changes under `--compiled-autograd`. Drop one.")
        self.number = self._execution_count()
        tree = self._parse(line, body)
        self.selection = Selection(
            shell.user_ns, tree, arguments.names, self.options, self._at_line
        )
        self.codes = self._compile(tree, silent=_ends_in_semicolon(self.source))
        self.journals: list[Journal] = []
        self._plain: list[str] = []
        """The names of what the cell has called of plain `torch.compile`."""

    def _execution_count(self) -> int:
        # The outermost, since the cell that `%%capture` runs within its own has the next number.
        running = (cells.number_of(frame.file) for frame in locations.current_stack())
        return int(next(filter(None, running), self.shell.execution_count))

    def _parse(self, line: str, body: str) -> ast.Module:
        """The code keeps the cell's line numbers, with comments in the place of its magic lines."""
        if body.lstrip().startswith("%%"):
            raise UsageError("Put `%%jit` below the other cell magics, not above them.")
        typed = _session.running.text
        header = typed[: typed.rfind(body.rstrip("\n"))]
        if "%%jit" not in header or not header.endswith("\n"):
            header = f"%%jit {line}".rstrip() + "\n"
        text = "".join(f"# {magic}\n" for magic in header.splitlines()) + body
        source = self.source = cells.numbered_as_typed(text, self.shell.transform_cell(text))
        # A kernel names a cell's file after its raw text, so the magic's own frame shows it too.
        raw = typed if typed.lstrip().startswith("%%jit") else header + body
        self.file = self.shell.compile.cache(source, self.number, raw_code=raw)
        cells.cells[self.file] = cells.Cell(self.number, header + body, _session.running.id)
        with _as_cell_error(self.shell):
            tree: ast.Module = self.shell.transform_ast(
                self.shell.compile.ast_parse(source, self.file)
            )
        return tree

    def _at_line(self, line: int) -> Location:
        return Location(self.file, line, self.number, "<module>")

    def _compile(self, tree: ast.Module, silent: bool) -> list[CodeType]:
        """The statements whose values are displayed are compiled apart, as for a prompt."""
        displayed = self.shell.ast_node_interactivity
        last = tree.body[-1] if tree.body and not silent else None
        codes = []
        for statement in announce_bindings(tree.body):
            unit: ast.mod
            is_value = isinstance(statement, ast.Expr)
            if is_value and (displayed == "all" or (statement is last and displayed != "none")):
                unit, mode = ast.Interactive([statement]), "single"
            else:
                unit, mode = ast.Module([statement], []), "exec"
            with (
                _as_cell_error(self.shell),
                self.shell.compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT),
            ):
                codes.append(self.shell.compile(unit, self.file, mode))
        return codes

    def run(self, last_runs: _rerun_diff.LastRuns) -> None:
        __tracebackhide__ = True
        if any(map(_awaits, self.codes)):
            raise UsageError("To `await`, `%%jit` must be the only cell magic, with autoawait on.")
        with self._running(last_runs):
            for code in self.codes:
                exec(code, self.shell.user_global_ns, self.shell.user_ns)

    async def run_awaiting(self, last_runs: _rerun_diff.LastRuns) -> None:
        __tracebackhide__ = True
        with self._running(last_runs):
            for code in self.codes:
                started = eval(code, self.shell.user_global_ns, self.shell.user_ns)
                if _awaits(code):
                    await started

    @contextlib.contextmanager
    def _running(self, last_runs: _rerun_diff.LastRuns) -> Iterator[None]:
        __tracebackhide__ = True
        notes = Report()
        feed = api.latest_cell = _feed(self.journals, self.selection.left_alone, self._plain, notes)

        def join(journal: Journal) -> None:
            journal.feeds.append(feed)
            self.journals.append(journal)

        self.selection.on_target += [lambda target: join(target.journal), inner_calls.watch]
        cell, arguments = _session.running, self.arguments
        cell.quiet = bool(arguments.quiet)
        cell.follow_compiles()
        measures = bool(arguments.check or arguments.bench)
        calls = CallRecorder(measures or bool(arguments.fix), trusts_guards=not arguments.check)
        repair = CellRepair(feed, self.file, self.shell.user_ns, arguments, calls)
        if not arguments.compiled_autograd:
            self.selection.on_target.append(repair.follow)

        def take_in(adopted: Adopted, entrance: Entrance) -> None:
            for undone in self.selection.give_way(entrance.subject):
                self.journals.remove(undone.journal)
            self._plain.append(adopted.name)
            join(adopted.journal)
            repair.follow(adopted)

        plain = PlainCompiles(take_in)
        self.shell.user_ns[CALLBACK] = self.selection.bound
        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(_recording_exports(join))
                stack.enter_context(plain.following(calls, notes))
                if arguments.compiled_autograd:
                    from jitlab.core.targets.compiled_autograd import compiling_backward

                    join(stack.enter_context(compiling_backward(self.options, OBSERVERS)))
                if measures:
                    from jitlab.core.measure.watch_cell import watching

                    check, bench = bool(arguments.check), bool(arguments.bench)
                    watch = watching(check, bench, arguments.allow_effects, cell.progress.show)
                    self.selection.on_target.append(stack.enter_context(watch))
                self.selection.start()
                yield
            if measures:
                plain.measure(f"In[{self.number}]", calls, arguments, cell.progress.show)
            if remark := self._remark():
                print(remark, file=sys.stderr)
        except Exception as error:
            api.explain_uncaught(error)
            repair.after_own_cell()
            raise
        else:
            repair.after_own_cell()
        finally:
            calls.let_go()
            self.shell.user_ns.pop(CALLBACK, None)
            if self.journals and not cell.quiet:
                cell.end_progress()
                report = feed.report()
                _session.mark_as_shown(self.journals, report)
                _rerun_diff.show_change(last_runs, report, self.number, cell.id)
                display(report)

    def _remark(self) -> str:
        if not self.journals:
            return _no_target_message(self.selection.left_alone)
        if self.options and self._plain and not any(each.target for each in self.journals):
            return (
                f"The options of %%jit are for its own targets. `{self._plain[0]}` comes from "
                "`torch.compile`, and has the options of that call."
            )
        return ""


@contextlib.contextmanager
def _recording_exports(join: Callable[[Journal], None]) -> Iterator[None]:
    journal = Journal(OBSERVERS)
    try:
        with listener.recording_exports(journal):
            yield
    finally:
        if journal.compiles:
            join(journal)
            keep_with_exported(journal)


def _awaits(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_COROUTINE)


def _ends_in_semicolon(source: str) -> bool:
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    words = [t.string for t in tokens if t.string.strip() and t.type != tokenize.COMMENT]
    return words[-1:] == [";"]


def _feed(
    journals: list[Journal], left_alone: dict[str, LeftAlone], plain: list[str], notes: Report
) -> Feed:
    def build() -> Report:
        report = report_of(journals, Report(left_alone=list(left_alone.values()), gaps=notes.gaps))
        if plain:
            report.title = ", ".join(dict.fromkeys([*(t.name for t in report.targets), *plain]))
        return report

    return Feed(build)


def _no_target_message(left_alone: dict[str, LeftAlone]) -> str:
    reasons = "".join(f" `{name}` was left alone: {it.reason}." for name, it in left_alone.items())
    return (
        f"%%jit found no target, and the cell called nothing from `torch.compile`.{reasons} "
        "Define a function or create an nn.Module in the cell, or name one: `%%jit NAME`."
    )


@contextlib.contextmanager
def _as_cell_error(shell: Any) -> Iterator[None]:
    # IPython lists the frames above a syntax error that a magic raises. This one is the cell's.

    def show_without_frames(filename: str | None = None, *_: object, **__: object) -> None:
        del shell.showsyntaxerror
        shell.showsyntaxerror(filename)

    try:
        yield
    except SyntaxError:
        shell.showsyntaxerror = show_without_frames
        raise
