"""Deciding: pure functions from a problem and a GPU to a plan. Nothing here needs MLIR."""
