"""`iree-compile`'s flags: those the driver acts on itself, and those it hands to IREE."""

from __future__ import annotations

import importlib.util
import re
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from layout_passes.pipelines.errors import OptionError
from layout_passes.pipelines.forks import NO_FORK

PHASES = (
    "start",
    "input",
    "abi",
    "preprocessing",
    "global-optimization",
    "dispatch-creation",
    "flow",
    "stream",
    "executable-sources",
    "executable-configurations",
    "executable-targets",
    "hal",
    "vm",
    "end",
)

TUNING_SPEC = "iree-codegen-tuning-spec-path"
SPEC_FLAGS = (
    TUNING_SPEC,
    "iree-codegen-transform-dialect-library",
    "iree-codegen-enable-default-tuning-specs",
)

_IREE_PREFIXES = ("iree-", "mlir-", "compile-", "dump-", "emit-mlir-", "log-", "output-format", "remarks-")
_BOOLEANS = dict.fromkeys(("", "true", "True", "TRUE", "1"), True) | dict.fromkeys(
    ("false", "False", "FALSE", "0"), False
)


@dataclass(frozen=True)
class IreeFlags:
    """The fields are the flags of `iree-compile`'s main function, which IREE's library does not read."""

    library: tuple[str, ...]
    """Every other flag, as given."""
    compile_from: str
    compile_to: str
    compile_mode: str
    output_format: str
    dump_phases_to: str
    emit_bytecode: bool
    bytecode_version: int
    remarks_filter: str
    remarks_file: str
    split_input_file: bool
    verify: bool

    @staticmethod
    def parse(flags: Iterable[str]) -> IreeFlags:
        reader = _FlagReader(flags)
        parsed = IreeFlags(
            compile_from=reader.choice("compile-from", PHASES, "start"),
            compile_to=reader.choice("compile-to", PHASES, "end"),
            compile_mode=reader.choice("compile-mode", ("std", "vm", "hal-executable", "precompile"), "std"),
            output_format=reader.choice("output-format", ("vm-bytecode", "vm-c", "vm-asm"), "vm-bytecode"),
            dump_phases_to=reader.text("dump-compilation-phases-to", ""),
            emit_bytecode=reader.boolean("emit-mlir-bytecode", False),
            bytecode_version=reader.integer("emit-mlir-bytecode-version", -1),
            remarks_filter=reader.text("remarks-filter", ""),
            remarks_file=reader.text("remarks-output-file", "mlir-remarks.yaml"),
            split_input_file=reader.boolean("split-input-file", False),
            verify=reader.boolean("verify", True),
            library=tuple(reader.unread),
        )
        if PHASES.index(parsed.compile_from) >= PHASES.index(parsed.compile_to):
            raise OptionError(
                f"--compile-from={parsed.compile_from} must come before --compile-to={parsed.compile_to}"
            )
        return parsed

    @property
    def outputs_mlir(self) -> bool:
        return self.compile_to != "end" or self.compile_mode == "precompile" or self.output_format == "vm-asm"

    def value(self, name: str) -> str | None:
        """The last value given to a flag of IREE's library, named without its dashes."""
        return flag_value(self.library, name)

    def with_value(self, name: str, value: object) -> IreeFlags:
        others = (flag for flag in self.library if flag_name(flag) != name)
        return replace(self, library=(*others, f"--{name}={value}"))


def flag_name(flag: str) -> str:
    return flag.lstrip("-").partition("=")[0]


def flag_value(flags: Iterable[str], name: str) -> str | None:
    values = [flag.partition("=")[2] for flag in flags if flag_name(flag) == name]
    return values[-1] if values else None


def separate_iree_flags(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Splits a command line into IREE's flags, each as one `--name=value` word, and the other words.

    Like LLVM's tools, it takes a long flag with one dash or two, and a value after `=` or as the next word.
    """
    iree, others = [], []
    words = list(reversed(argv))
    while words:
        word = words.pop()
        if word == "--":
            others += [word, *reversed(words)]
            break
        if re.match(r"-[a-z][a-z-]{2}", word):
            word = f"-{word}"
        if not (word.startswith("--") and word[2:].startswith(_IREE_PREFIXES)):
            others.append(word)
        elif "=" not in word and words and _known_flags().get(word[2:]):
            iree.append(f"{word}={words.pop()}")
        else:
            iree.append(word)
    return iree, others


def iree_compile_path() -> Path:
    """IREE's own native `iree-compile`, found without loading the compiler into this process."""
    with NO_FORK:
        spec = importlib.util.find_spec("iree.compiler")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(
            "compiling needs IREE's compiler: run `pip install iree-base-compiler`", name="iree.compiler"
        )
    return Path(spec.origin).parent / "_mlir_libs" / "iree-compile"


def is_known_to_iree(flag: str) -> bool:
    return flag_name(flag) in _known_flags()


@cache
def _known_flags() -> dict[str, bool]:
    """Each flag's name, and whether it takes a value."""
    with NO_FORK:
        listing = subprocess.run(
            [iree_compile_path(), "--help-list-hidden"], capture_output=True, text=True, errors="replace"
        )
    listed = re.findall(r"^ +--([\w-]+)(=<)?", listing.stdout, re.MULTILINE)
    return {name: bool(value) for name, value in listed}


class _FlagReader:
    """Takes flags out of a list, by name."""

    def __init__(self, flags: Iterable[str]) -> None:
        self.unread = list(flags)
        for flag in self.unread:
            if not flag.startswith("-") or flag_name(flag) in ("", "o"):
                raise OptionError(f"'{flag}' is not an IREE flag here: write each as one word, --name=value")

    def text(self, name: str, default: str) -> str:
        value = flag_value(self.unread, name)
        self.unread = [flag for flag in self.unread if flag_name(flag) != name]
        return default if value is None else value

    def choice(self, name: str, choices: Sequence[str], default: str) -> str:
        if (value := self.text(name, default)) not in choices:
            raise OptionError(f"--{name} is '{value}', but must be one of {', '.join(choices)}")
        return value

    def boolean(self, name: str, default: bool) -> bool:
        if (value := self.text(name, str(default))) not in _BOOLEANS:
            raise OptionError(f"--{name} is '{value}', but must be true or false")
        return _BOOLEANS[value]

    def integer(self, name: str, default: int) -> int:
        value = self.text(name, str(default))
        try:
            return int(value)
        except ValueError:
            raise OptionError(f"--{name} is '{value}', but must be an integer") from None
