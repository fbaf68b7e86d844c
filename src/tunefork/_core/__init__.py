"""Events, state and decisions. Nothing here does I/O, reads a clock or uses global random state."""
