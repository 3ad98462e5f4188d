"""The magics that take code to measure: check, bench, profile, fix, tune and reduce."""

# IPython's argument decorators have no annotations.
# mypy: disable-error-code="untyped-decorator"

import argparse
import ast
import contextlib
import dis
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import (
    Magics,
    line_cell_magic,
    line_magic,
    magics_class,
    needs_local_scope,
    no_var_expand,
)
from IPython.core.magic_arguments import argument, magic_arguments, parse_argstring
from IPython.display import display

from jitlab.core.errors import Interrupted, UsageError
from jitlab.core.progress import OnProgress
from jitlab.core.report import Bench, Check, Profile
from jitlab.core.report.experiments import Repair, Tuning
from jitlab.core.report.reduction import Reduction, require_absent, require_script_path
from jitlab.magics.calls import ParsedCall

Result = TypeVar("Result", Check, Bench, Profile, Repair, Tuning, Reduction)
Names = Mapping[str, Any] | None

_CODE = argument("code", nargs="*", help="A call such as `f(x, dim=1)`, or any other statement.")
_BACKWARD = argument("--backward", action="store_true", help="Run backward after each call too.")
_AGAINST = argument("--against", metavar="CALLABLE", help="Compare with this, and not with eager.")
_EFFECTS = argument(
    "--allow-effects",
    action="store_true",
    help="Repeat the code's writes and other effects in every run, as timeit would.",
)
_BUDGET = argument("--budget", type=float, metavar="SECONDS", help="Time to spend. Default: 120.")
_RETURN = argument("-o", dest="returns", action="store_true", help="Return the result.")
_OPTION = re.compile(r"(--\w[\w-]*|-o(?!\S))(=?)")
_VALUE = re.compile(r"""\s*("[^"]*"|'[^']*'|\S+)""")


@magics_class
class MeasureMagics(Magics):
    shell: InteractiveShell

    @magic_arguments()
    @argument(
        "--backward",
        action=argparse.BooleanOptionalAction,
        help="Insist on gradients, or leave them out. By default, they are compared if any exist.",
    )
    @argument("--steps", type=int, metavar="N", help="Make N calls in a row, and compare each.")
    @_AGAINST
    @_EFFECTS
    @_RETURN
    @_CODE
    @line_cell_magic
    @no_var_expand
    @needs_local_scope
    def jit_check(self, line: str, cell: str | None = None, local_ns: Names = None) -> Check | None:
        """Compare code as it runs compiled with eager: outputs, gradients, mutations and aliasing.

        Your variables, tensors, modules and random numbers are left as they were.

        Examples::

            %jit_check step(x)
            %jit_check --no-backward F.cross_entropy(model(x), y)
            %jit_check --steps 100 train_step(x, y)
            result = %jit_check --against reference step(x)
        """
        from jitlab.core.measure.check import check

        request = _Request(self.shell, self.jit_check, line, cell, local_ns)
        backward = request.options.backward
        with request.measuring() as progress:
            result = check(
                *request.call(),
                backward=backward,
                steps=request.options.steps,
                against=request.against(),
                allow_effects=request.options.allow_effects,
                progress=progress,
            )
        return request.answer(result)

    @magic_arguments()
    @_BACKWARD
    @argument(
        "--backend",
        "--backends",
        action="append",
        default=[],
        help="Backends to compile with in private, with commas between.",
    )
    @argument("--mode", action="append", default=[], help="Inductor modes to time, likewise.")
    @argument("--sweep", metavar="NAME=SIZES", help="Time the call with NAME at each of SIZES.")
    @argument("--budget", type=float, metavar="SECONDS", help="Time to spend timing. Default: 2.")
    @_AGAINST
    @_EFFECTS
    @_RETURN
    @_CODE
    @line_cell_magic
    @no_var_expand
    @needs_local_scope
    def jit_bench(self, line: str, cell: str | None = None, local_ns: Names = None) -> Bench | None:
        """Time code as it runs compiled, and all in eager mode, side by side.

        Your variables, tensors, modules and random numbers are left as they were: timing a
        training step does not train the model.

        Examples::

            %jit_bench model.generate(tokens, max_new_tokens=8)
            %jit_bench --backward --backend inductor,aot_eager --mode max-autotune model(x)
            %jit_bench --sweep n=10,1000,100000 step(torch.randn(n))

            %%jit_bench
            for x, y in loader:
                train_step(x, y)
        """
        from jitlab.core.measure.timing.bench import BUDGET_S, bench, sweep

        request = _Request(self.shell, self.jit_bench, line, cell, local_ns)
        options = request.options
        names = [name for given in options.backend + options.mode for name in given.split(",")]
        budget_s = BUDGET_S if options.budget is None else options.budget
        try:
            with request.measuring() as progress:
                if options.sweep:
                    name, sizes = _sweep(options.sweep, request.code)
                    result = sweep(
                        lambda size: request.call({name: size}),
                        sizes,
                        options.backward,
                        names or None,
                        request.against(),
                        budget_s,
                        options.allow_effects,
                        progress,
                    )
                else:
                    result = bench(
                        *request.call(),
                        options.backward,
                        names or None,
                        against=request.against(),
                        budget_s=budget_s,
                        allow_effects=options.allow_effects,
                        progress=progress,
                    )
        except Interrupted as interrupt:
            if interrupt.result:
                display(interrupt.result)
            raise
        return request.answer(result)

    @magic_arguments()
    @_BACKWARD
    @argument("--budget", type=float, metavar="SECONDS", help="Time to spend timing. Default: 1.")
    @argument("--trace", metavar="FILE", help="Also write a Chrome trace, which Perfetto opens.")
    @_EFFECTS
    @_RETURN
    @_CODE
    @line_cell_magic
    @no_var_expand
    @needs_local_scope
    def jit_profile(
        self, line: str, cell: str | None = None, local_ns: Names = None
    ) -> Profile | None:
        """Time each graph, kernel and library call of code that runs compiled, and each line.

        Examples::

            %jit_profile step(x)
            %jit_profile --backward --trace model.json model(x)
        """
        from jitlab.core.measure.timing.profile import BUDGET_S, profile

        request = _Request(self.shell, self.jit_profile, line, cell, local_ns)
        options = request.options
        trace = Path(options.trace.strip("'\"")).expanduser() if options.trace else None
        if trace and (trace.is_dir() or not trace.parent.is_dir()):
            raise UsageError(
                f"Cannot write a trace to {str(trace)!r}: name a file in a folder that exists."
            )
        budget_s = BUDGET_S if options.budget is None else options.budget
        with request.measuring() as progress:
            result = profile(
                *request.call(),
                options.backward,
                budget_s=budget_s,
                allow_effects=options.allow_effects,
                progress=progress,
            )
        if trace:
            result.save_trace(trace)
        return request.answer(result)

    @magic_arguments()
    @argument("--patch", metavar="FILE", help="Judge this unified diff, and try nothing else.")
    @_BUDGET
    @_EFFECTS
    @_RETURN
    @_CODE
    @line_magic
    @no_var_expand
    @needs_local_scope
    def jit_fix(self, line: str, local_ns: Names = None) -> Repair | None:
        """Try fixes on a call in private, and show the diff of those that work. Nothing is edited.

        Examples::

            %jit_fix step(x)
            repair = %jit_fix [step(batch) for batch in batches]
        """
        from jitlab.core.source.patches import patch_in
        from jitlab.experiments.fix.search import BUDGET_S, fix

        request = _Request(self.shell, self.jit_fix, line, None, local_ns)
        with request.measuring() as progress:
            options = request.options
            result = fix(
                *request.call(),
                patch=options.patch and patch_in(options.patch),
                budget_s=BUDGET_S if options.budget is None else options.budget,
                allow_effects=options.allow_effects,
                progress=progress,
            )
        return request.answer(result)

    @magic_arguments()
    @_BACKWARD
    @argument("--goal", default="time", help="What to make least: time, memory or compile.")
    @argument(
        "--budget",
        type=float,
        metavar="SECONDS",
        help="Time to spend. Default: 120, and 600 for the goal compile.",
    )
    @argument(
        "--try",
        dest="added",
        action="append",
        default=[],
        metavar="'FLAGS'",
        help="One more candidate, as options of %%jit.",
    )
    @argument(
        "--pin", default="", metavar="'FLAGS'", help="Options of %%jit that every candidate has."
    )
    @_EFFECTS
    @_RETURN
    @_CODE
    @line_magic
    @no_var_expand
    @needs_local_scope
    def jit_tune(self, line: str, local_ns: Names = None) -> Tuning | None:
        """Search the ways to compile a call, check and time each, and show the best.

        Examples::

            %jit_tune model(x)
            %jit_tune --backward --goal memory model(x)
            %jit_tune --pin '--dynamic' --try '-o cpp_wrapper=true' [model(x) for x in batches]
        """
        from jitlab.experiments.tune.search import tune
        from jitlab.magics._cell import compile_options
        from jitlab.magics.jit import parse_line

        request = _Request(self.shell, self.jit_tune, line, None, local_ns)
        options = request.options
        pinned, *added = (
            compile_options(parse_line(each.strip("'\"")), self.shell.user_ns)
            for each in (options.pin, *options.added)
        )
        with request.measuring() as progress:
            result = tune(
                *request.call(),
                options.backward,
                options.goal,
                options.budget,
                candidates=added,
                pin=pinned,
                allow_effects=options.allow_effects,
                progress=progress,
            )
        return request.answer(result)

    @magic_arguments()
    @argument("--budget", type=float, metavar="SECONDS", help="Time to spend. Default: 600.")
    @argument(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help="A compiled run that takes longer counts as a hang. Default: 300.",
    )
    @argument("--save", metavar="FILE", help="Also write the script to this .py file.")
    @argument("--overwrite", action="store_true", help="Let --save replace a file that exists.")
    @_EFFECTS
    @_RETURN
    @_CODE
    @line_magic
    @no_var_expand
    @needs_local_scope
    def jit_reduce(self, line: str, local_ns: Names = None) -> Reduction | None:
        """Shrink a call that crashes or is wrong when compiled to a script for a bug report.

        Examples::

            %jit_reduce model(x)
            %jit_reduce --save repro.py --budget 120 [step(x) for x in batches]
            reduction = %jit_reduce step(x)
        """
        from jitlab.experiments.reduce.search import BUDGET_S, TIMEOUT_S, reduce

        request = _Request(self.shell, self.jit_reduce, line, None, local_ns)
        options = request.options
        file = Path(options.save.strip("'\"")).expanduser() if options.save else None
        if file:
            require_script_path(file)
            require_absent([] if options.overwrite else [file])

        def shown_and_saved(result: Reduction) -> Reduction | None:
            answer = request.answer(result)
            if file and result.script is not None:
                result.save(file, options.overwrite)
            return answer

        try:
            with request.measuring() as progress:
                result = reduce(
                    *request.call(),
                    budget_s=BUDGET_S if options.budget is None else options.budget,
                    timeout=TIMEOUT_S if options.timeout is None else options.timeout,
                    allow_effects=options.allow_effects,
                    progress=progress,
                )
        except Interrupted as interrupt:
            options.returns = False
            shown_and_saved(interrupt.result)
            raise
        return shown_and_saved(result)


class _Request:
    """One use of a measuring magic: its options, its code, and what becomes of its result."""

    def __init__(
        self,
        shell: InteractiveShell,
        magic: Callable[..., Any],
        line: str,
        cell: str | None,
        local_ns: Names,
    ) -> None:
        self._shell, self._is_cell = shell, cell is not None
        self._locals = {} if local_ns is shell.user_global_ns else dict(local_ns or {})
        self.options, self.code = _parse(magic, line)
        if cell is not None:
            if self.code and not self.code.startswith("#"):
                raise UsageError(f"`{self.code}` is not an option. Put code on the lines below.")
            if getattr(self.options, "against", None):
                raise UsageError("`--against` needs one call, whose arguments both callables get.")
            self.code = cell

    def call(self, names: Names = None) -> ParsedCall:
        from jitlab.magics._measured_code import read_cell, read_line

        scope = {**self._locals, **(names or {})}
        if self._is_cell:
            return read_cell(self._shell, self.code, scope)
        needs_arguments = bool(getattr(self.options, "against", None))
        return read_line(self._shell, self.code, scope, needs_arguments)

    def against(self) -> Any:
        if self.options.against is None:
            return None
        text = re.sub(r"""^(["'])(.*)\1$""", r"\2", self.options.against)
        try:
            other = eval(text, {**self._shell.user_global_ns, **self._locals})
        except Exception as error:
            raise UsageError(f"`--against {text}`: {type(error).__name__}: {error}") from error
        if not callable(other):
            raise UsageError(f"`--against` takes a callable, and `{text}` is not one.")
        return other

    @contextlib.contextmanager
    def measuring(self) -> Iterator[OnProgress]:
        from jitlab.core.trials.describe_call import typed_as
        from jitlab.widgets.progress import Progress

        with typed_as(self.code.strip()), Progress() as progress:
            yield progress.show

    def answer(self, result: Result) -> Result | None:
        """Display `result` once, and return it if `-o` or an assignment asks for it."""
        step = _next_step()
        is_echoed = step in ("PRINT_EXPR", "CALL_INTRINSIC_1")
        if not (is_echoed and self.options.returns):
            display(result)
        return result if self.options.returns or not (is_echoed or step == "POP_TOP") else None


def _next_step() -> str:
    """The instruction that gets the running magic's value, which shows if anything will use it."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name not in ("run_line_magic", "run_cell_magic"):
        frame = frame.f_back
    if (caller := frame.f_back) is None:
        return ""
    steps = dis.get_instructions(caller.f_code)
    return next((step.opname for step in steps if step.offset > caller.f_lasti), "")


def _parse(magic: Any, line: str) -> tuple[argparse.Namespace, str]:
    """The options, before or after the code, and the code as it was typed."""
    flags = magic.parser._option_string_actions
    before, code = "", line.strip()
    while option := _OPTION.match(code):
        end = option.end()
        # argparse accepts the start of a name.
        actions = [action for flag, action in flags.items() if flag.startswith(option[1])]
        takes_value = option[2] or any(action.nargs != 0 for action in actions)
        if takes_value and (value := _VALUE.match(code, end)):
            end = value.end()
        before, code = f"{before} {code[:end]}", code[end:].lstrip()
    ends = (option.start() for option in re.finditer(r"\s--[a-z]", code))
    end = next((end for end in ends if _ends_there(code, end)), len(code))
    options = parse_argstring(
        magic, re.sub(r"""(--[\w-]+)=(?=["'])""", r"\1 ", f"{before} {code[end:]}")
    )
    if options.code:
        raise UsageError(f"`{options.code[0]}` is neither an option nor in the call.")
    return options, code[:end].rstrip()


def _ends_there(code: str, end: int) -> bool:
    """Whether `code[:end]` is whole statements, and does not stop within a comment."""
    try:
        body = ast.parse(code[:end]).body
    except SyntaxError:
        return False
    return bool(body) and "#" not in code[:end].encode()[body[-1].end_col_offset :].decode()


def _sweep(option: str, call: str) -> tuple[str, list[float]]:
    name, _, listed = option.partition("=")
    try:
        sizes = [float(size) for size in listed.split(",")]
    except ValueError:
        raise UsageError(f"`--sweep {option}` should look like `--sweep n=10,1000,1e6`.") from None
    if not (name.isidentifier() and re.search(rf"\b{name}\b", call)):
        raise UsageError(f"The call does not use `{name}`. Write it like `f(torch.randn({name}))`.")
    return name, [int(size) if size.is_integer() else size for size in sizes]
