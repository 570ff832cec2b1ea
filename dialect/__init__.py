"""Typed values for the IREE attributes and ops that layouts are written in."""
