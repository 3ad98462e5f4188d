"""`%jit_triton` and `%%jit_kernel`."""

import re
from typing import Any

from IPython.core.magic import Magics, line_cell_magic, line_magic, magics_class, no_var_expand
from IPython.core.magic_arguments import argument, magic_arguments, parse_argstring
from IPython.display import display

from jitlab.core.errors import UsageError, unknown
from jitlab.core.report import Evidence, Location
from jitlab.magics import _session
from jitlab.magics.calls import parse_call

_TARGET = argument("target", metavar="TARGET", help="A compiled function or module.")


@magics_class
class KernelMagics(Magics):
    @magic_arguments()
    @_TARGET
    @argument("--arch", help="The GPU: sm_80, or by default sm_90.")
    @argument("--backend", help="inductor or jitlab. By default the target's own, or Inductor.")
    @argument("--run", action="store_true", help="Interpret the kernels, and compare with eager.")
    @argument("--timeout", type=float, metavar="SECONDS", help="The time limit. Default: 300.")
    @line_magic
    @no_var_expand
    def jit_triton(self, line: str) -> None:
        """Show the Triton kernels that a GPU would get, down to PTX. It needs no GPU.

        The target must have been called. If it ran on a GPU, and you give no options, these are the
        kernels that really ran.

        Examples::

            %jit_triton step
            %jit_triton model --arch sm_80 --run
        """
        options = _given(parse_argstring(self.jit_triton, line))
        target = self._target(options.pop("target"))

        import jitlab
        from jitlab.widgets import preview as summary
        from jitlab.widgets import report as inspector
        from jitlab.widgets.progress import Progress

        with Progress() as progress:
            preview = jitlab.triton_preview(target, **options, progress=progress.show)
        has_inspector = bool(preview) and hasattr(self.shell, "kernel")
        display(summary.sheet_of(preview, with_code=not has_inspector).mimebundle(), raw=True)
        if has_inspector:
            first = Evidence("kernels", preview[0].graph, preview[0].name)
            forms = inspector.mimebundle(jitlab.report(target), first)
            display(forms, metadata=inspector.metadata(), raw=True)

    @magic_arguments()
    @_TARGET
    @argument("kernel", nargs="?", metavar="KERNEL", help="Its name, if there are several.")
    @argument("--graph", metavar="ID", help="Its graph, where several have such a kernel.")
    @argument("--phase", choices=("forward", "backward"), help="Its phase, where both have it.")
    @argument("--restore", action="store_true", help="Put this original back, or all of them.")
    @argument("--tolerance", type=float, help="The relative error allowed. For float32 it is 1e-4.")
    @argument(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help="Limit for a call of the edit: about 10.",
    )
    @argument("--on", metavar="CALL", help="A real call to try it on too, such as `step(x)`.")
    @argument("--no-made-up", action="store_true", help="Try it on that call alone.")
    @line_cell_magic
    @no_var_expand
    def jit_kernel(self, line: str, cell: str | None = None) -> None:
        """Replace a generated kernel with the cell's text.

        As a line magic, it puts the kernel's source in a new cell. Running that cell builds the
        edit, tries it in a subprocess, compares it with the original and times both. Only an edit
        that passes is swapped into the live function.

        Examples::

            %jit_kernel step cpp_fused_gelu_0
            %jit_kernel step cpp_fused_gelu_0 --restore
            %jit_kernel step cpp_fused_gelu_0 --on step(x, scale=2)
        """
        assert self.shell is not None
        line, call = _without_call(line)
        options = _given(parse_argstring(self.jit_kernel, line))
        made_up = not options.pop("no_made_up")
        name, kernel = options.pop("target"), options.pop("kernel", None)
        target = self._target(name, kernel)
        which = {key: options.pop(key) for key in ("graph", "phase") if key in options}

        from jitlab.kernels import workbench
        from jitlab.widgets.progress import Progress

        if options.pop("restore"):
            display(workbench.restore_kernel(target, kernel, **which))
        elif cell is None:
            spelling, source = workbench.kernel_source(target, kernel, **which)
            flags = "".join(f" --{option} {value}" for option, value in options.items())
            if not made_up:
                flags += " --no-made-up"
            if call:
                flags += f" --on {call}"
            self.shell.set_next_input(f"%%jit_kernel {name} {spelling}{flags}\n{source}")
        else:
            with Progress() as progress:
                result = workbench.edit_kernel(
                    target,
                    kernel,
                    cell,
                    **which,
                    **options,
                    on=parse_call(self.shell, call) if call else None,
                    made_up=made_up,
                    at=self._here(),
                    progress=progress.show,
                )
            display(result)

    def _target(self, name: str, kernel: str | None = None) -> Any:
        """What `name` is bound to, or else the target that goes by `name` in its report.

        The inspector knows only the latter, and after `fast = jitlab.jit(f)` that is `f`.
        """
        from jitlab.core.targets.target import alive, find

        assert self.shell is not None
        namesakes = [t for t in alive if t.name == name and t.active and not t.private]
        if not namesakes or find(self.shell.user_ns.get(name)):
            return self._bound(name)
        variables = {id(t): key for key, v in self.shell.user_ns.items() if (t := find(v))}
        fitting = [t for t in namesakes if any(k.name == kernel for k in t.report().kernels)]
        fitting = fitting or namesakes
        fitting = [t for t in fitting if id(t) in variables] or fitting
        if len(fitting) == 1:
            return fitting[0].callable
        if "." in name:
            return self._bound(name)
        known = " or ".join(sorted(f"`{variables[id(t)]}`" for t in fitting if id(t) in variables))
        raise UsageError(
            f"Several targets are called `{name}`. Write {known or 'a variable'} instead."
        )

    def _bound(self, name: str) -> Any:
        assert self.shell is not None
        first, *attributes = name.split(".")
        if not all(part.isidentifier() for part in (first, *attributes)):
            raise UsageError(f"Give the name of a target, such as `step`, not `{name}`.")
        if first not in self.shell.user_ns:
            raise unknown("name", first, (n for n in self.shell.user_ns if not n.startswith("_")))
        try:
            return self.shell.ev(name)
        except AttributeError as error:
            raise UsageError(f"There is no `{name}`: {error}.") from None

    def _here(self) -> Location:
        """The line of the magic."""
        assert self.shell is not None
        text, number = _session.running.text, self.shell.displayhook.prompt_count
        blank = text[: len(text) - len(text.lstrip())].count("\n")
        return Location(f"In[{number}]", 1 + blank, number)


def _without_call(line: str) -> tuple[str, str]:
    """The line without `--on CALL`, and the call, which may have spaces and quotes of its own."""
    found = re.search(r"(?<!\S)--on[ =]\s*(.*\))(?=\s*($|--\w))", line)
    if found is None:
        if re.search(r"(?<!\S)--on\b", line):
            raise UsageError("`--on` takes a call, such as `--on step(x)`.")
        return line, ""
    return line[: found.start()] + line[found.end() :], found[1]


def _given(options: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(options).items() if value is not None}
