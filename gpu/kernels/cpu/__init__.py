"""Kernels for the CPU: Numba with explicit vectors, compiled for the machine at hand and cached on disk.

`simd` and `tile` are the language that the kernels are written in, `jit` compiles them and `thread_pool` runs them.
"""
