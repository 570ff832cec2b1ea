"""A kernel as formulas: what each stored element is, in terms of indices and loads."""
