"""The kernels for NVIDIA GPUs, in Triton. All but `driver.py` also runs on a CPU, under Triton's interpreter.

Triton compiles a kernel anew for each pattern of its arguments (an integer of 1, a multiple of 16), and two such
builds may add in different orders. So whatever varies with the batch is marked `do_not_specialize`.
"""
