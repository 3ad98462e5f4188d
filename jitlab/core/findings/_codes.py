"""Every finding code. A test holds this to the entries of docs/findings.md."""

CODES = (
    "capture-incomplete", "checked", "compile-error", "edit-dropped", "from-log", "graph-break",
    "hook-frozen", "hook-skipped", "kernel-edited", "mismatch", "not-compiled", "not-measured",
    "output-gradient", "rank-divergence", "recompile", "recompile-limit", "slower", "stale-code",
    "timed", "timing-distorted", "unknown-records",
)  # fmt: skip
