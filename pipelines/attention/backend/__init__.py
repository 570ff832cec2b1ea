"""The PyTorch back end, which docs/pytorch.md describes. All of it but `entry_points` imports torch."""
