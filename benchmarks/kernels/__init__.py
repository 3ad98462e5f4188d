"""jitlab's kernel generator against Inductor and eager mode: `python -m benchmarks.kernels -h`."""
