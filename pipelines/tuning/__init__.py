"""`layout-tune`: the planner's candidates, compiled, checked and timed on a GPU."""
