"""`%%jit` and `%jit_why`."""

import argparse
import ast
import re
import shlex
from typing import TYPE_CHECKING, Any, NoReturn

from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand
from IPython.display import display

import jitlab
from jitlab.core.errors import UsageError, unknown
from jitlab.core.imports import uninterrupted
from jitlab.magics import _session
from jitlab.magics.calls import parse_call

if TYPE_CHECKING:
    from jitlab.magics._cell import CellRun
    from jitlab.magics._rerun_diff import LastRuns


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"%%jit: {message}.")


def _setting(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, not {text!r}")
    try:
        return key, ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except (ValueError, SyntaxError):
        return key, value


_parser = _Parser("%%jit", add_help=False, allow_abbrev=False)
_parser.add_argument("names", nargs="*")
_parser.add_argument("--backend")
_parser.add_argument("--mode")
_parser.add_argument("--dynamic", action=argparse.BooleanOptionalAction)
_parser.add_argument("-o", dest="options", type=_setting, action="append")
_parser.add_argument("--set", dest="settings", type=_setting, action="append")
_parser.add_argument("--allow-effects", action="store_true")
for _flag in ("fullgraph", "compiled-autograd", "guard-hooks", "check", "bench", "fix", "quiet"):
    _parser.add_argument(f"--{_flag}", action="store_true", default=None)


def parse_line(line: str) -> argparse.Namespace:
    try:
        words = shlex.split(line, comments=True)
    except ValueError as error:
        raise UsageError(f"%%jit: {error}.") from None
    arguments, rest = _parser.parse_known_intermixed_args(words)
    if rest:
        raise unknown("option", rest[0].partition("=")[0], _parser._option_string_actions)
    return arguments


@magics_class
class JitMagics(Magics):
    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self.last_runs: LastRuns = {}

    @cell_magic
    @no_var_expand
    def jit(self, line: str, cell: str) -> None:
        """Run the cell with its functions and modules compiled, and show what the compiler did.

        Usage: ``%%jit [NAME ...] [options]``

        With no names, the targets are the cell's top-level functions and the modules that it
        creates. Names that start with ``_``, hooks and training loops are left alone. Whatever
        the cell calls of plain ``torch.compile``, as through a trainer, is reported too.

        Options::

            --backend NAME        inductor (the default), jitlab, aot_eager, eager, any other
                                  registered backend, or a variable that holds a callable
            --mode MODE           as in torch.compile: reduce-overhead, max-autotune, ...
            --dynamic             leave sizes open from the first compile
            --no-dynamic          compile again for every new size
            --fullgraph           make a graph break an error
            -o KEY=VALUE          an option of the backend; may be repeated
            --set KEY=VALUE       a setting of Dynamo, AOTAutograd or Inductor, for these
                                  targets alone; may be repeated
            --compiled-autograd   capture the whole of each .backward() in the cell
            --guard-hooks         recompile when a module gets its first hook
            --check               compare every call in the cell with eager
            --bench               time each target beside eager
            --fix                 then try fixes on its calls in private, and show those that work
            --allow-effects       let --check, --bench and --fix repeat a call's writes
            --quiet               display nothing; jitlab.report() has the findings

        Example::

            %%jit --dynamic
            def step(x, w):
                return torch.nn.functional.gelu(x @ w).sum()

            step(torch.randn(64, 32), torch.randn(32, 8, requires_grad=True)).backward()
        """
        __tracebackhide__ = True
        self._prepare(line, cell).run(self.last_runs)

    async def jit_awaiting(self, line: str, cell: str) -> None:
        """What a `%%jit` cell that awaits is turned into."""
        __tracebackhide__ = True
        await self._prepare(line, cell).run_awaiting(self.last_runs)

    def _prepare(self, line: str, cell: str) -> "CellRun":
        __tracebackhide__ = True
        with uninterrupted():
            from jitlab.magics._cell import CellRun
        return CellRun(self.shell, parse_line(line), line, cell)

    @line_magic
    @no_var_expand
    def jit_why(self, line: str) -> Any:
        """Say whether a call would reuse a compiled graph, and if not, which guards fail.

        The arguments are evaluated, but the call is not made and nothing is compiled.

        Example::

            %jit_why step(torch.randn(20, 32), w)
        """
        assert self.shell is not None
        answer = jitlab.why(*parse_call(self.shell, line))
        # A value is shown only at the end of a cell, and this is often asked inside a `with`.
        own_line = rf"^[ \t]*%jit_why[ \t]+{re.escape(line.strip())}[ \t]*$"
        cell = _session.running.text.rstrip()
        found = re.search(own_line, cell, re.MULTILINE)
        if found and (found.end() < len(cell) or found[0][0] != "%"):
            return display(answer)
        return answer
