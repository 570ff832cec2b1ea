"""Distribution of anchored tiles to per-thread code."""
