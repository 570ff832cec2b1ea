"""Passes on the host program, for what cannot be changed from inside one kernel."""
