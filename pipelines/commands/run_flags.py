"""The flags that say what to call a program with, for the commands that run one."""

from __future__ import annotations

import argparse
from collections.abc import Callable

from layout_passes.pipelines.errors import OptionError


def not_negative(kind: type[int] | type[float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not (value := kind(text)) >= 0:
            raise argparse.ArgumentTypeError(f"{text} is not zero or more")
        return value

    return number


def _sizes(text: str) -> list[int]:
    if not all(size.strip().isdecimal() for size in text.split(",")):
        raise argparse.ArgumentTypeError(f"'{text}' is not a size or a list such as 128,256")
    return [int(size) for size in text.split(",")]


def add_call_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--function", metavar="NAME", help="default: main, or the only function")
    add(
        "--input",
        action="append",
        default=[],
        help="one for each argument: @x.npy, a number, 2xf32=1,2 or 2xf32=random (default: all random)",
    )
    add("--parameters", action="append", default=[], metavar="[SCOPE=]FILE", help="external parameters")
    add(
        "--dynamic-sizes",
        type=_sizes,
        default=[],
        metavar="N[,N...]",
        help="for every ? of random inputs, or each",
    )
    add("--seed", type=not_negative(int), default=0, help="of the random inputs (default: 0)")
    add("--tolerance", type=not_negative(float), help="the relative L2 error allowed (default: by type)")


def check_call_arguments(arguments: argparse.Namespace) -> None:
    if arguments.input and arguments.dynamic_sizes:
        raise OptionError(
            "--dynamic-sizes is for random inputs, and --input gives the sizes already: give one"
        )
