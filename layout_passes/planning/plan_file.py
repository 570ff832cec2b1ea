"""Plans as JSON that a person can edit."""

from __future__ import annotations

import difflib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any, get_args

from layout_passes.diagnostics import Diagnostic, LayoutError
from layout_passes.dialect.intrinsic import Intrinsic
from layout_passes.planning.plan import Lanes, Plan, Residence, Step

__all__ = ["format_plans", "plan_to_json", "read_plans"]

FORMAT, VERSION = "layout-passes-plan", 1
_LARGEST = 1 << 16
_MOST_BYTES = 64 << 20


def plan_to_json(plan: Plan) -> dict[str, Any]:
    fields = asdict(plan) | {"tiles": dict(plan.tiles)}
    fields["steps"] = [asdict(step) | {"intrinsic": step.intrinsic.name} for step in plan.steps]
    del fields["steps" if plan.lanes else "lanes"]
    return fields


def format_plans(plans: Iterable[tuple[str, str, Plan]]) -> str:
    """The text of a plan file, from each kernel's name, target and plan."""
    kernels = [{"name": name, "target": arch, "plan": plan_to_json(plan)} for name, arch, plan in plans]
    return json.dumps({"format": FORMAT, "version": VERSION, "kernels": kernels}, indent=2) + "\n"


def read_plans(path: str | os.PathLike[str]) -> dict[tuple[str, str], Plan]:
    """The plans in a file, by kernel name and target. Raises LayoutError, with every mistake of form."""
    name, reader = os.fspath(path), _Reader()
    try:
        with open(name, "rb") as stream:
            data = stream.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise ValueError(f"it has more than {_MOST_BYTES >> 20} MiB")
        plans = reader.document(json.loads(data, object_pairs_hook=_without_repeats))
    except json.JSONDecodeError as error:
        message = f"a plan file is JSON, but this is not: {error.msg}; --emit-plan writes one"
        raise LayoutError([Diagnostic("error", name, error.lineno, error.colno, message)]) from None
    except OSError as error:
        reader.mistakes.append(f"cannot read the plan file: {error.strerror}")
    except (UnicodeDecodeError, RecursionError):
        reader.mistakes.append("a plan file is a little JSON text, and this is not; --emit-plan writes one")
    except ValueError as error:
        reader.mistakes.append(f"cannot read the plan file: {error}")
    if reader.mistakes:
        raise LayoutError(Diagnostic("error", name, 0, 0, mistake) for mistake in reader.mistakes)
    return plans


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    if len(set(names)) < len(names):
        raise ValueError(f"'{next(n for n in names if names.count(n) > 1)}' is given twice; keep one")
    return dict(pairs)


class _Reader:
    _PLAN: Mapping[str, type] = {
        "tiles": dict,
        "row_subgroups": int,
        "column_subgroups": int,
        "steps": list,
        "lanes": dict,
        "promote": bool,
        "residence": str,
        "buffers": int,
        "padded": bool,
        "stage_results": bool,
        "subgroups_per_simd": int,
    }
    _KINDS: Mapping[type, str] = {
        dict: "an object",
        list: "a list",
        int: "an integer",
        bool: "true or false",
        str: "a string",
    }

    def __init__(self) -> None:
        self.mistakes: list[str] = []

    def fields(
        self, value: Any, path: str, types: Mapping[str, type], required: Iterable[str] | None = None
    ) -> bool:
        """Whether `value` is an object with keys and types from `types`. All are required unless it says."""
        before = len(self.mistakes)
        if not isinstance(value, dict):
            self.mistakes.append(f"{path} must be an object with {', '.join(types)}")
            return False
        self.mistakes += (f"{path} has no '{key}'; add it" for key in required or types if key not in value)
        for key, item in value.items():
            least = 0 if key == "buffers" else 1
            if key not in types:
                near = difflib.get_close_matches(key, types, n=1)
                hint = f"did you mean '{near[0]}'?" if near else f"the keys are {', '.join(types)}"
                self.mistakes.append(f"{path} has the unknown key '{key}'; {hint}")
            elif type(item) is not types[key]:
                self.mistakes.append(
                    f"{path}.{key} is {json.dumps(item)[:60]}, but must be {self._KINDS[types[key]]}"
                )
            elif isinstance(item, int) and types[key] is int and not least <= item <= _LARGEST:
                self.mistakes.append(f"{path}.{key} is {item}, but must be from {least} to {_LARGEST}")
        return len(self.mistakes) == before

    def document(self, document: Any) -> dict[tuple[str, str], Plan]:
        plans: dict[tuple[str, str], Plan] = {}
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            self.mistakes.append(
                f'this is no plan file, as it lacks "format": "{FORMAT}"; --emit-plan writes one'
            )
        elif document.get("version") != VERSION:
            self.mistakes.append(
                f"the plan file has version {json.dumps(document.get('version'))}, but this release reads "
                f"version {VERSION}; upgrade layout-passes, or write the plan again with --emit-plan"
            )
        elif self.fields(document, "the file", {"format": str, "version": int, "kernels": list}):
            for number, entry in enumerate(document["kernels"]):
                path = f"kernels[{number}]"
                if not self.fields(entry, path, {"name": str, "target": str, "plan": dict}):
                    continue
                if (key := (entry["name"], entry["target"])) in plans:
                    self.mistakes.append(
                        f"{path} is a second plan for kernel '{key[0]}' on {key[1]}; keep one"
                    )
                if plan := self.plan(entry["plan"], f"{path}.plan"):
                    plans[key] = plan
        return plans

    def plan(self, value: Any, path: str) -> Plan | None:
        before = len(self.mistakes)
        if not self.fields(value, path, self._PLAN, ("tiles", "row_subgroups")):
            return None
        self.fields(value["tiles"], f"{path}.tiles", dict.fromkeys(value["tiles"], int))
        if value.get("residence", "direct") not in get_args(Residence):
            self.mistakes.append(
                f"{path}.residence is '{value['residence']}', but must be one of "
                f"{', '.join(get_args(Residence))}"
            )
        made = {"tiles": tuple(value["tiles"].items())}
        made["steps"] = tuple(
            self.step(step, f"{path}.steps[{i}]") for i, step in enumerate(value.get("steps", ()))
        )
        lane_types = dict.fromkeys(("rows", "stream", "inner", "run"), int)
        if "lanes" in value and self.fields(value["lanes"], f"{path}.lanes", lane_types):
            value = value | {"lanes": Lanes(**value["lanes"])}
        return Plan(**(value | made)) if len(self.mistakes) == before else None

    def step(self, value: Any, path: str) -> Step | None:
        try:
            if self.fields(value, path, {"intrinsic": str, "transposed": bool, "k_run": int}):
                return Step(Intrinsic.named(value["intrinsic"]), value["transposed"], value["k_run"])
        except ValueError as error:
            self.mistakes.append(f"{path}: {error}")
        return None
