"""A user's own passes: from a Python file, or from an installed package's entry points."""

from __future__ import annotations

import importlib.metadata
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from types import ModuleType

from layout_passes.base import Pass
from layout_passes.diagnostics import Diagnostic, LayoutError
from layout_passes.registry import PASSES

__all__ = ["ENTRY_POINTS", "blaming", "known_passes"]

ENTRY_POINTS = "layout_passes.passes"


def known_passes(files: Sequence[str], warn: Callable[[Diagnostic], None]) -> list[type[Pass]]:
    """Ours, the installed ones and those in `files`. A broken file raises, and a package only warns."""
    passes = list(PASSES)
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS):
        try:
            with blaming(entry.value, "cannot be loaded"):
                passes += _new_passes(entry.load(), entry.value, passes)
        except LayoutError as error:
            message = f"the installed passes '{entry.name}' are left out: {error.diagnostics[0].message}"
            warn(Diagnostic("warning", entry.value, 0, 0, message))
    for number, file in enumerate(dict.fromkeys(files)):
        loader = SourceFileLoader(f"layout_passes_plugin_{number}", file)
        module = sys.modules[loader.name] = ModuleType(loader.name)  # Dataclasses look their module up.
        module.__file__ = file
        with blaming(file, "cannot be loaded"):
            exec(loader.source_to_code(loader.get_data(file), file), vars(module))
        passes += _new_passes(module, file, passes)
    return passes


@contextmanager
def blaming(file: str, what: str) -> Iterator[None]:
    """Turns an exception in a user's code into an error at the last line of `file` that it passed through."""
    try:
        yield
    except LayoutError:
        raise
    except (Exception, SystemExit) as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file
        ]
        line = error.lineno if isinstance(error, SyntaxError) and error.filename == file else [0, *lines][-1]
        message = f"this code {what}: {type(error).__name__}: {error}"
        raise LayoutError([Diagnostic("error", file, line or 0, 1, message)]) from None


def _new_passes(loaded: object, origin: str, known: Sequence[type[Pass]]) -> list[type[Pass]]:
    """`loaded` is a pass, or a module that defines some."""
    members = vars(loaded).values() if isinstance(loaded, ModuleType) else [loaded]
    kinds = [each for each in dict.fromkeys(filter(inspect.isclass, members)) if issubclass(each, Pass)]
    found = [kind for kind in kinds if "name" in vars(kind) and not inspect.isabstract(kind)]
    new, problem = [kind for kind in found if kind not in known], None
    if not found:
        problem = "there is no pass here; define a subclass of FunctionPass with a name and run_on_function"
    for place, kind in enumerate(new):
        if not isinstance(kind.name, str) or not kind.name.replace("-", "_").isidentifier():
            problem = f"{kind.__name__} has the name {kind.name!r}; use letters, digits and dashes"
        elif any(kind.name == other.name for other in (*known, *new[:place])):
            problem = f"there is already a pass called {kind.name}; give {kind.__name__} another name"
    if problem:
        raise LayoutError([Diagnostic.in_file(origin, problem)])
    return new
