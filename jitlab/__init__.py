"""Compiler Explorer for `torch.compile`, inside Jupyter.

In a notebook, `%load_ext jitlab` and put `%%jit` on a cell. In a script, start with `jitlab.jit`.

PYTEST_DONT_REWRITE: it has a plugin, and `jitlab run -m pytest` imports it before pytest can.
"""

import importlib
from typing import TYPE_CHECKING, Any

from jitlab.core import display
from jitlab.core.imports import uninterrupted

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

# Each name is imported on first use: loading a saved report must not cost an import of torch.
_PUBLIC = {
    "jit": "core.api",
    "unjit": "core.api",
    "report": "core.api",
    "record": "core.api",
    "why": "core.why",
    "check": "core.measure.check",
    "bench": "core.measure.timing.bench",
    "profile": "core.measure.timing.profile",
    "fix": "experiments.fix.search",
    "tune": "experiments.tune.search",
    "reduce": "experiments.reduce.search",
    "load": "core.loading",
    "diff": "core.loading",
    "Report": "core.report",
    "JitlabError": "core.errors",
    "triton_preview": "kernels.preview",
    "inspect": "widgets.inspector",
}
__all__ = list(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in __dir__():
        raise AttributeError(f"module 'jitlab' has no attribute {name!r}")
    with uninterrupted():
        module = importlib.import_module(f"jitlab.{_PUBLIC.get(name, name)}")
    value = globals()[name] = getattr(module, name) if name in _PUBLIC else module
    return value


def _views() -> display.Views:
    from jitlab.widgets import views

    return views


display.views = _views


def __dir__() -> list[str]:
    return [*_PUBLIC, "aot", "repairs"]


def load_ipython_extension(shell: "InteractiveShell") -> None:
    from jitlab import magics

    magics.load(shell)


def unload_ipython_extension(shell: "InteractiveShell") -> None:
    from jitlab import magics

    magics.unload(shell)
