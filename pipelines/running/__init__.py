"""Runs compiled programs, in the simulator or on a GPU, and checks their results."""
