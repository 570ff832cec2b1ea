"""MLIR passes that lay the tiles of a contraction out over subgroups, lanes and registers."""

__version__ = "0.8.1"

__all__ = ["__version__"]
