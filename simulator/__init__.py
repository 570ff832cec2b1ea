"""Runs the LLVM IR of compiled AMD kernels on the CPU."""
