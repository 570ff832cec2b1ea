"""What no plan goes beyond, on any GPU."""

__all__ = [
    "FEWEST_WARPGROUP_ROWS",
    "HIGHEST_CHEAP_CAP",
    "LARGEST_HEAD",
    "LONGEST_PLANE",
    "MOST_COPIES",
    "MOST_DECODE_ROWS",
    "MOST_STAGES",
    "MOST_STEPS",
    "SHORT_WARPGROUP_STEP",
    "TILE_REACH",
]

FEWEST_WARPGROUP_ROWS = 33
"""With fewer, most of a wgmma would be padding, which pays only in a decode."""

HIGHEST_CHEAP_CAP = 128
"""`1 - 2 / (1 + exp(2 * x))` is a tanh to 2e-7, which a softcap multiplies. 16-bit weights hide this much."""

LARGEST_HEAD = 1024
"""A tile holds a whole head. No tile is longer than this in any other dimension either."""

LONGEST_PLANE = (1 << 31) - (1 << 16)
"""Of a dimension of a tensor map, in which a tile's coordinates are 32 bits wide."""

MOST_COPIES = 4
"""Of one buffer in shared memory."""

MOST_STAGES = 8
"""Copies of a buffer that producers fill. A matmul's small tiles need that many in flight."""

MOST_DECODE_ROWS = 64
"""Up to here attention is decoding, which may split its keys. With more rows it is a prefill."""

MOST_STEPS = 1 << 30
"""Of a kernel's loop, so that it counts in 32 bits. AMD's scalar unit cannot order wider integers."""

SHORT_WARPGROUP_STEP = 64
"""A plan with wgmma has a step under this only where no other fits."""

TILE_REACH = (1 << 31) - 256
"""The bytes that one tile may span in memory, since offsets within it are 32 bits wide."""
