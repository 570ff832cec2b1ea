"""Reads kernels into the plain values of `model.py`. It runs in the compile's worker process."""
