"""Report -> findings. Each module here explains one cause, in a generator called `rule`."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterable

from jitlab.core.report import Finding, Report

_ORDER = {"error": 0, "warning": 1, "info": 2}


@functools.cache
def _rules() -> list[Callable[[Report], Iterable[Finding]]]:
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    return [importlib.import_module(f"{__name__}.{name}").rule for name in names if name[0] != "_"]


def explain(report: Report) -> list[Finding]:
    """Every finding about `report`: the most severe first, then in source order."""
    findings: list[Finding] = []
    for rule in _rules():
        try:
            findings += rule(report)
        except Exception as error:  # A faulty rule must not cost the user the others.
            message = f"The rule `{rule.__module__}` failed ({type(error).__name__}: {error})."
            findings.append(Finding("capture-incomplete", "warning", message))
    return sorted(
        findings, key=lambda f: (_ORDER[f.severity], f.location.line if f.location else 0)
    )
