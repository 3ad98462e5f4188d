"""Facts that torch does not log, read from the compiler's objects while it logs."""
