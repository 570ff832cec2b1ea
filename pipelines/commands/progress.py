"""Shows what a long compile is doing, on a terminal."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from layout_passes.pipelines.driver.supervisor import Listener

_SECONDS_BEFORE_SHOWING = 2


class _StatusLine(Listener):
    def __init__(self) -> None:
        self._start = time.monotonic()
        self._line: Any = None

    def progress(self, step: str) -> None:
        elapsed = time.monotonic() - self._start
        if elapsed < _SECONDS_BEFORE_SHOWING:
            return
        text = f"[{elapsed:.0f} s] {step}"
        if self._line is None:
            from tqdm import tqdm  # Importing it takes a noticeable part of a short compile.

            self._line = tqdm(desc=text, bar_format="{desc}", leave=False, dynamic_ncols=True, miniters=0)
        self._line.set_description_str(text, refresh=False)
        self._line.update(0)

    def log(self, text: str) -> None:
        if self._line is not None:
            self._line.clear()
        super().log(text)

    def close(self) -> None:
        if self._line is not None:
            self._line.close()


@contextmanager
def compile_progress(quiet: bool = False) -> Iterator[Listener]:
    """A listener for `compile_source` that keeps a status line, if standard error is a terminal."""
    if quiet or not sys.stderr.isatty():
        yield Listener()
        return
    status = _StatusLine()
    try:
        yield status
    finally:
        status.close()
