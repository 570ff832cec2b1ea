"""What no plan goes beyond, on any GPU."""

__all__ = ["LARGEST_HEAD", "MOST_COPIES", "TILE_REACH"]

LARGEST_HEAD = 1024
"""A tile holds a whole head. No tile is longer than this in any other dimension either."""

MOST_COPIES = 4
"""Of one buffer in shared memory."""

TILE_REACH = (1 << 31) - 256
"""The bytes that one tile may span in memory, since offsets within it are 32 bits wide."""
