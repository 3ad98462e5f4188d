"""Replaces a generated kernel with an edit of it, once a subprocess has found the edit sound.

`api` and `slots` run in the user's process; `trial`, `buffers` and `faults` in the subprocess.
"""

from jitlab.kernels.workbench.api import edit_kernel, kernel_source, restore_kernel

__all__ = ["edit_kernel", "kernel_source", "restore_kernel"]
