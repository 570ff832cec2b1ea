"""Counts what kernels do, by running only the instructions that decide branches and addresses."""
