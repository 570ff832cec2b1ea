"""Starts a worker, watches it, and turns its death or silence into an error that names the kernel."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, wait
from typing import IO

from layout_passes.diagnostics import Diagnostic, LayoutError
from layout_passes.pipelines.driver.messages import READING_FLAGS, Finished, Reported, Request, Step
from layout_passes.pipelines.errors import OptionError

_SECONDS_FOR_A_STEP = 600
_SECONDS_FOR_A_KERNEL = 30
_SECONDS_AFTER_AN_ERROR = 3  # Enough for IREE to finish its message; not for it to carry on.
_SECONDS_TO_EXIT = 10
_SECONDS_BETWEEN_TICKS = 0.25
_LAST_WORDS_BYTES = 2048

# The worker imports from where the caller does, whatever its folder and environment would give it.
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from layout_passes.pipelines.driver.worker import main; main(*sys.argv[1:3])"
)


@dataclass
class Listener:
    """Hears from a compile while it runs, on the calling thread."""

    def progress(self, step: str) -> None:
        """Called at each step, and a few times a second during a long one."""

    def log(self, text: str) -> None:
        """What IREE printed on standard error, as for --mlir-print-ir-after-all."""
        sys.stderr.write(text)


class _Deaf(Listener):
    def log(self, text: str) -> None:
        pass


@dataclass
class _Outcome:
    step: Step = field(default_factory=lambda: Step("starting"))
    diagnostics: list[Diagnostic] = field(default_factory=list)
    finished: Finished | None = None
    last_words: bytes = b""
    """What IREE printed since the last sign of life. If it dies, this is the reason it gave."""
    timed_out: bool = False
    status: int = 0

    @property
    def has_errors(self) -> bool:
        return any(diagnostic.severity == "error" for diagnostic in self.diagnostics)


def run_worker(request: Request, listener: Listener) -> tuple[Finished, tuple[Diagnostic, ...]]:
    """Returns the worker's last message and the warnings, or raises LayoutError or OptionError."""
    outcome = _watch(request, listener)
    if outcome.finished is None and not (outcome.timed_out and outcome.has_errors):
        outcome.diagnostics.append(_explain_end(request, outcome))
    elif outcome.finished is not None and outcome.finished.exception is not None:
        raise outcome.finished.exception
    if outcome.finished is None or outcome.has_errors:
        raise LayoutError(outcome.diagnostics)
    return outcome.finished, tuple(dict.fromkeys(outcome.diagnostics))


def _explain_end(request: Request, outcome: _Outcome) -> Diagnostic:
    step = outcome.step
    last_words = outcome.last_words.decode(errors="replace").strip().splitlines()
    if outcome.timed_out:
        seconds = _time_limit(request, step)
        error = step.error(f"gave up after {seconds:g} s of {step}; --timeout=SECONDS allows more")
    elif step.activity == READING_FLAGS:
        lines = [line.removeprefix("iree-compile: ") for line in last_words]
        raise OptionError("IREE refused the flags: " + " ".join(lines or [_cause_of_death(outcome.status)]))
    else:
        if len(step.kernels) > 1 and not request.one_by_one:
            again = _watch(replace(request, one_by_one=True), _Deaf())
            if again.finished is None and not again.timed_out and again.step.kernels:
                step = again.step
        error = step.error(f"IREE died ({_cause_of_death(outcome.status)}) while {step}")
    notes = tuple(Diagnostic("note", None, 0, 0, f"IREE printed: {line[:300]}") for line in last_words[-3:])
    return replace(error, file=error.file or request.source_name, notes=notes)


def _cause_of_death(status: int) -> str:
    if status >= 0:
        return f"exit status {status}"
    if -status == signal.SIGKILL:
        return "killed, perhaps for lack of memory"
    return (signal.strsignal(-status) or f"signal {-status}").lower()


def _time_limit(request: Request, step: Step) -> float:
    return request.options.timeout or _SECONDS_FOR_A_STEP + _SECONDS_FOR_A_KERNEL * len(step.kernels)


def _watch(request: Request, listener: Listener) -> _Outcome:
    request_path = request.scratch / "request"
    request_path.write_bytes(pickle.dumps(request))
    read_end, write_end = os.pipe()
    with Connection(read_end, writable=False) as messages:
        try:
            process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, request_path, str(write_end), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=[write_end],
            )
        finally:
            os.close(write_end)
        with process:
            try:
                assert process.stderr is not None
                outcome = _listen(request, messages, process.stderr, listener, process.poll)
                if not outcome.timed_out:
                    outcome.status = process.wait()
                return outcome
            finally:
                process.kill()


def _listen(
    request: Request, messages: Connection, log: IO[bytes], listener: Listener, poll: Callable[[], int | None]
) -> _Outcome:
    """Reads the worker's messages and its standard error until it ends or runs out of time."""
    outcome = _Outcome()
    channels: list[Connection | int] = [log.fileno(), messages]
    deadline = time.monotonic() + _SECONDS_FOR_A_STEP

    def pass_on_log(keep: int = 0) -> None:
        end = outcome.last_words.rfind(b"\n", 0, -keep) + 1 if keep else len(outcome.last_words)
        if end:
            listener.log(outcome.last_words[:end].decode(errors="replace"))
            outcome.last_words = outcome.last_words[end:]

    while channels:
        if time.monotonic() > deadline:
            outcome.timed_out = True
            break
        ready = wait(channels, _SECONDS_BETWEEN_TICKS)
        if log.fileno() in ready:  # First, so that what was printed before a message is not kept after it.
            if printed := os.read(log.fileno(), 1 << 16):
                outcome.last_words += printed
                pass_on_log(keep=_LAST_WORDS_BYTES)
            else:
                channels.remove(log.fileno())
        elif messages in ready:
            try:
                message = messages.recv()
            except (EOFError, OSError):
                channels.remove(messages)
                continue
            if isinstance(message, Step):
                # A message can be read after the death that followed it; then the log is the reason.
                if poll() is None and message.activity != READING_FLAGS:
                    pass_on_log()
                outcome.step = message
                deadline = time.monotonic() + _time_limit(request, message)
            elif isinstance(message, Reported):
                outcome.diagnostics.append(message.diagnostic)
                if message.from_iree and message.diagnostic.severity == "error":
                    deadline = min(deadline, time.monotonic() + _SECONDS_AFTER_AN_ERROR)
            else:
                outcome.finished = message
                deadline = time.monotonic() + _SECONDS_TO_EXIT
        elif poll() is not None:  # A tool that IREE started still holds the log open.
            break
        listener.progress(str(outcome.step))
    if outcome.finished is not None:
        pass_on_log()
    return outcome
