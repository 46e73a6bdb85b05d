"""Compares a device's kernels with the reference kernels, checks that batching changes no bit, and times them.

`__main__` is the process behind `actors-engine check`, and `first_start` is the short form that a new runner runs.
"""
