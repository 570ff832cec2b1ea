"""What the two tables of counts on AMD share: their choice of targets, and printing row by row."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from layout_passes.simulator.targets import TARGETS

MISSING = "-"


def parse_with_targets(parser: argparse.ArgumentParser, listed: Sequence[str]) -> argparse.Namespace:
    """Its `targets` are those given, or else `listed`."""
    parser.add_argument(
        "targets", nargs="*", default=listed, metavar="TARGET", help=f"default: {', '.join(listed)}"
    )
    arguments = parser.parse_args()
    if unknown := [target for target in arguments.targets if target not in TARGETS]:
        parser.error(f"{unknown[0]} is not one of {', '.join(TARGETS)}")
    return arguments


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def print_header(*columns: str) -> None:
    print_row(*columns)
    print_row(*["---"] * len(columns))
