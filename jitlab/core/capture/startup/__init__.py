"""What carries over from one start of a program to the next: disk caches and precompiled code."""
