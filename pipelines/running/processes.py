"""Runs a step of work in a process of its own, which a GPU fault or a hang cannot outlive."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from layout_passes.diagnostics import CompileWarning, LayoutError
from layout_passes.host.errors import RunError
from layout_passes.pipelines.errors import AttentionError, OptionError
from layout_passes.pipelines.runtime.devices import usual_name
from layout_passes.pipelines.runtime.drivers import open_gpu

_SECONDS_TO_DIE = 5


@dataclass
class StepResult:
    failure: str = ""
    facts: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    timed_out: bool = False


def identify(result: StepResult, device: str) -> None:
    """A step, since a broken driver can hang as it starts."""
    gpu = open_gpu(device, 0)
    result.facts = {"product": gpu.product, "driver": gpu.driver_version, "record": usual_name(gpu.hardware)}


def in_a_process(step: Callable[..., None], arguments: Sequence[Any], time_limit: float) -> StepResult:
    """Calls `step(result, *arguments)`, which fills in the result. Both must be picklable."""
    with (
        tempfile.NamedTemporaryFile() as answer,
        tempfile.TemporaryFile() as request,
        tempfile.TemporaryFile() as log,
    ):
        pickle.dump((step, arguments), request)
        request.seek(0)
        # The child imports from where we do, and not from the current folder.
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, answer.name],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=request,
            stdout=log,
            stderr=log,
        )
        try:
            status = process.wait(time_limit)
        except subprocess.TimeoutExpired:
            return StepResult(f"no answer after {time_limit:g} s; --time-limit allows more", timed_out=True)
        finally:
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # One that is stuck in a driver cannot die.
                process.wait(_SECONDS_TO_DIE)
        if status == 0 and (text := answer.read()):
            return StepResult(**json.loads(text))
        log.seek(0)
        last_words = log.read().decode(errors="replace").strip().splitlines()[-2:]
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return StepResult("\n".join([f"the process died ({cause})", *last_words]))


def _main(answer: str) -> None:
    step, arguments = pickle.load(sys.stdin.buffer)
    result = StepResult()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CompileWarning)
        try:
            step(result, *arguments)
        except (AttentionError, LayoutError, OptionError, RunError, ModuleNotFoundError) as error:
            result.failure = str(error)
    ours = (str(each.message) for each in caught if each.category is CompileWarning)
    result.warnings = list(dict.fromkeys(ours))
    Path(answer).write_text(json.dumps(asdict(result)))


if __name__ == "__main__":
    _main(sys.argv[1])
