"""Passes that write a plan into a kernel as tiles on tensors, and improve those tiles."""
