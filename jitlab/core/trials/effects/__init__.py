"""Stops what a trial could not undo, before it happens."""
