"""Runs a call again in private: its effects are stopped, and its state is put back."""
