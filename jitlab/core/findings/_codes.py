"""Every finding code. A test holds this to the entries of docs/findings.md."""

CODES = (
    "capture-incomplete", "checked", "compile-error", "compile-warning", "edit-dropped", "from-log",
    "graph-break", "hook-frozen", "hook-skipped", "kernel-edited", "memory-peak", "memory-view",
    "mismatch", "not-compiled", "not-measured", "output-gradient", "rank-divergence", "recompile",
    "recompile-limit", "repeated-graph", "slower", "stale-code", "timed", "timing-distorted",
    "unfused", "unknown-records", "unrolled-loop", "exported", "fixed-size", "size-assumed",
    "training-mode", "triton-clash", "cache-miss", "slow-compile",
)  # fmt: skip
