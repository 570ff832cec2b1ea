"""Executes one kernel on a batch of workgroups, with all their lanes in step."""
