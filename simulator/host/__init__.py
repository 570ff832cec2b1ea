"""The host side of a compiled program: which buffers it makes and which kernels it launches."""
