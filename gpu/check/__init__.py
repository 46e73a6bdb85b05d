"""Holds a device's kernels to the reference ones and to the same-bits promise, and times them.

`__main__` is the process behind `actors-engine check`, and `first_start` is the short form that a runner goes through.
"""
