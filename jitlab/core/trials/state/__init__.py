"""Finds the state that a call can change, and puts it back."""
