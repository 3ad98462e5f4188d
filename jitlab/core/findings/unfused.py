"""`unfused`: operations that Inductor leaves to ATen, for a reason that the user can change."""

import re
from collections.abc import Iterator

from jitlab.core.findings._words import listed
from jitlab.core.report import Evidence, Finding, Graph, Kernel, Location, Remedy, Report
from jitlab.core.report.report import Severity

_REASONS = {
    "complex": (
        "they are on complex numbers, for which Inductor generates no code",
        Remedy(
            "Do the same arithmetic on the real and imaginary parts, as two real tensors.",
            rewrite="values.real_product",
        ),
    ),
    "random": (
        "`fallback_random` is on",
        Remedy("Turn `fallback_random` off once you have compared the results with eager's."),
    ),
}
_VIEW = re.compile(r"view_as_real|aten\.(view|reshape|permute|unsqueeze)\b")
_NO_OTHER_WAY = ("fft", "linalg", "stft")
"""These are library calls whatever their dtype, and need their complex operands."""


def rule(report: Report) -> Iterator[Finding]:
    found: dict[tuple[str, str], list[Kernel]] = {}
    for graph in report.graphs:
        calls = [k for k in graph.kernels if k.language == "library" and k.phase == "forward"]
        for kernel in calls:
            if reason := _reason(kernel, graph, report):
                found.setdefault((graph.frame, reason), []).append(kernel)
        if any(name in kernel.code for kernel in calls for name in _NO_OTHER_WAY):
            found.pop((graph.frame, "complex"), None)
    for (_, reason), kernels in found.items():
        kernels = [kernel for kernel in kernels if kernel.graph == kernels[0].graph]
        lines: list[Location] = list(dict.fromkeys(each for k in kernels for each in k.locations))
        why, remedy = _REASONS[reason]
        message = (
            f"The operations from {listed([str(line) for line in lines])} run one by one as "
            "library "
            f"calls, and are not fused: {why}."
        )
        evidence = Evidence("kernels", kernels[0].graph, kernels[0].name)
        severity: Severity = "warning" if reason == "complex" else "info"
        place = next(iter(lines), None)
        yield Finding("unfused", severity, message, place, evidence=evidence, remedies=[remedy])


def _reason(kernel: Kernel, graph: Graph, report: Report) -> str:
    if kernel.stage not in graph.stages or graph.backend != "inductor":
        return ""
    nodes = {node.name: node for node in graph.stages[kernel.stage].nodes}
    own = [nodes[name] for name in kernel.nodes if name in nodes]
    if all(_VIEW.search(node.target) for node in own):
        return ""
    touched = [*own, *(nodes[name] for node in own for name in node.inputs if name in nodes)]
    if any((node.dtype or "").startswith("complex") for node in touched):
        return "complex"
    is_on = report.environment.config.get("torch._inductor.config.fallback_random") == "True"
    return (
        "random"
        if is_on and any(w in kernel.code for w in ("rand", "bernoulli", "dropout"))
        else ""
    )
