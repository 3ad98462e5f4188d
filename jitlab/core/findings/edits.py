"""`kernel-edited` and `edit-dropped`: where an edit from the workbench runs, and where not."""

from collections.abc import Iterator

from jitlab.core.report import Evidence, Finding, Report


def rule(report: Report) -> Iterator[Finding]:
    edited = {edit.graph for edit in report.edits if not edit.dropped}
    for edit in report.edits:
        made = f" ({edit.location})" if edit.location else ""
        subject = f"your edit of `{edit.kernel}`{made}"
        if edit.dropped:
            message = f"`{edit.target}` was compiled afresh, which dropped {subject}."
            yield Finding("edit-dropped", "warning", message, fix="Run the edit's cell again.")
            continue
        yield Finding(
            "kernel-edited",
            "info",
            f"Graph {edit.graph} of `{edit.target}` runs {subject}.",
            fix=f"`%jit_kernel {edit.target} --restore` puts the original back.",
            evidence=Evidence("kernels", edit.graph, edit.kernel),
        )
        for graph in (graph for graph in edit.bypassed_by if graph not in edited):
            yield Finding(
                "edit-dropped",
                "warning",
                f"`{edit.target}` recompiled, and the new graph {graph} lacks {subject}. "
                f"Only calls that still fit graph {edit.graph} use it.",
                fix=f"Edit the new graph's kernel too, with `%jit_kernel {edit.target} KERNEL "
                f"--graph {graph}`, or avoid the recompile.",
                evidence=Evidence("guards", graph),
            )
