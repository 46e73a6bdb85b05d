"""The scheduler: which sequences run in each step, and when each one ends."""
