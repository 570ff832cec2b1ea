"""The figures of a kernel's hot loop, from its assembly alone. `figures.py` is the way in."""
