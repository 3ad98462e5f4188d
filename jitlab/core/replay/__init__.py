"""Graphs as plain data, made-up inputs for them, and other processes to run them in."""
