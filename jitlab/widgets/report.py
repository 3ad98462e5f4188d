"""How a `Report` shows itself."""

import sys
from typing import Any

from jitlab.core.report import Evidence, Report
from jitlab.widgets.static import html, text

__all__ = ["mimebundle", "text"]


def mimebundle(report: Report, opening: Evidence | None = None) -> dict[str, Any]:
    """The inspector in a Jupyter kernel; text and static HTML anywhere else."""
    shell = (ipython := sys.modules.get("IPython")) and ipython.get_ipython()
    if getattr(shell, "kernel", None) is None:
        return {"text/plain": text(report), "text/html": html(report)}

    from jitlab.widgets.inspector import output_for

    return output_for(report, opening)
