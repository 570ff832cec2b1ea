"""The versions of IREE that this library was tested with, and those installed."""

from importlib import metadata

from layout_passes.pipelines.forks import NO_FORK

TESTED_IREE = "3.14"
_IREE_PACKAGES = ("iree-base-compiler", "iree-base-runtime")


def iree_versions() -> dict[str, str]:
    """The version of each IREE package that is installed."""
    found = {}
    for package in _IREE_PACKAGES:
        try:
            with NO_FORK:  # It imports a parser.
                found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return found


def version_warnings() -> list[str]:
    """One sentence for each installed IREE package outside the tested range."""
    return [
        f"{package} {version} is installed, but layout-passes was tested only with {TESTED_IREE}.x; "
        f"run `pip install '{package}=={TESTED_IREE}.*'`"
        for package, version in iree_versions().items()
        if not version.startswith(f"{TESTED_IREE}.")
    ]
