"""Reports what was chosen for each kernel, why, and which lane holds what."""
