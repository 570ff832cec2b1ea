"""How IREE names kernels. Importing this does not load IREE."""


def is_version_of(name: str, original: str) -> bool:
    """IREE specializes a kernel for ranges of sizes into copies called NAME_0, NAME_1 and so on."""
    stem, _, number = name.rpartition("_")
    return name == original or (stem == original and number.isdigit())
