"""`%jit_triton` and `%%jit_kernel`."""

from typing import Any

from IPython.core.magic import Magics, line_cell_magic, line_magic, magics_class, no_var_expand
from IPython.core.magic_arguments import argument, magic_arguments, parse_argstring
from IPython.display import display

from jitlab.core.errors import UsageError, unknown
from jitlab.core.report import Evidence, Location
from jitlab.magics import _session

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
        display(summary.mimebundle(preview, with_code=not has_inspector), raw=True)
        if has_inspector:
            first = Evidence("kernels", preview[0].graph, preview[0].name)
            display(inspector.mimebundle(jitlab.report(target), first), raw=True)

    @magic_arguments()
    @_TARGET
    @argument("kernel", nargs="?", metavar="KERNEL", help="Its name, unless there is only one.")
    @argument("--graph", metavar="ID", help="Its graph, where several have such a kernel.")
    @argument("--phase", choices=("forward", "backward"), help="Its phase, likewise.")
    @argument("--restore", action="store_true", help="Put the original back: by default, all.")
    @argument("--tolerance", type=float, help="The relative error allowed. float32: 1e-4.")
    @argument("--timeout", type=float, metavar="SECONDS", help="For a call of the edit: about 10.")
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
        """
        assert self.shell is not None
        options = _given(parse_argstring(self.jit_kernel, line))
        name, kernel = options.pop("target"), options.pop("kernel", None)
        target = self._target(name)
        which = {key: options.pop(key) for key in ("graph", "phase") if key in options}

        from jitlab.kernels import workbench
        from jitlab.widgets.progress import Progress

        if options.pop("restore"):
            display(workbench.restore_kernel(target, kernel, **which))
        elif cell is None:
            spelling, source = workbench.kernel_source(target, kernel, **which)
            flags = "".join(f" --{option} {value}" for option, value in options.items())
            self.shell.set_next_input(f"%%jit_kernel {name} {spelling}{flags}\n{source}")
        else:
            with Progress() as progress:
                result = workbench.edit_kernel(
                    target,
                    kernel,
                    cell,
                    **which,
                    **options,
                    at=self._here(),
                    progress=progress.show,
                )
            display(result)

    def _target(self, name: str) -> Any:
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


def _given(options: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(options).items() if value is not None}
