"""Keeps the backend's programs from one process to the next, in AOTAutograd's disk cache.

On a second start Dynamo traces again, but AOTAutograd and the generator do not run. An entry holds
the text of the forward and backward programs and of their kernels, and for a recorded compile the
inspector's listings too. The built kernels come from the kernel cache, or are built again.

`key.py` says what an entry is good for, and `entry.py` what it holds. Neither knows any kind of
step or pass, so a change to the generator needs none here.
"""
