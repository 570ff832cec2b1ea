"""Reads the textual LLVM IR that IREE dumps."""
