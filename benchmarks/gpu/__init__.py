"""The benchmarks that `make gpu-check` runs. pytest collects these files only when they are named.

PYUTILS_REHEARSAL=1 runs the same code on small CPU tensors, and its figures mean nothing.
"""
