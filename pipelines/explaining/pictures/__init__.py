"""Draws layouts as self-contained SVG, and as grids for a terminal."""
