"""The moves that work from the values with which a run reaches a line, whatever the line does."""
