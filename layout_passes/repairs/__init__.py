"""What IREE gets wrong in the kernels that the planner leaves to it: mended, or else refused."""
