"""What a compiled attention program is specialised for: not batch sizes, lengths or strides."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from layout_passes.dialect.hardware import Hardware
from layout_passes.isa import family_of

Job = Literal["forward", "forward+lse", "backward", "backward+mask"]
"""A variant's is one of the first three: it says apart whether, and how, a mask gets its gradient."""

HEAD, GROUP, ROW, KEY, DEPTH, COLUMN = "head", "group", "row", "key", "depth", "column"
"""The loops after the batch. A key head serves a `group` of query heads; Q.K sums over `depth`."""

SEQUENCE, PAGE, SLOT, KEY_SLOT, CHUNK, FIELD = "sequence", "page", "slot", "key slot", "chunk", "field"
"""Those of a packed batch, where `row` and `key` count all its tokens. `sequences.py` has the slots."""

PART, MERGES, BLANK = "part", "merges", "blank"
"""Those of keys that are split. `forward.py` has them."""

LINE = "line"
"""All the dimensions of a strided result but its last, as they follow each other in memory."""

ROW_STATISTICS = ("lse", "grad_lse", "lse_rest")
"""The inputs with a float32 for each row. `lse_rest` is what rounding took from the log-sum-exp."""

LONGEST = (1 << 30) - 1
"""The largest size of a loop, and stride within a tile. Kernels count those in 32 bits."""

FURTHEST = 1 << 48
"""The largest stride from one batch entry or head to the next."""

ANY_STRIDE = 0
"""The `run` of an array whose last dimension is not contiguous."""

MASK_RUN = 8
"""The `run` of a mask whose rows are aligned. That of any other is 1."""

_SHORT, _LONG = 1024, 4096
_NARROW_HEAD = 64
_CHUNK_ROWS, _CHUNK_ROWS_ON_CDNA = 128, 256  # Those of the tallest tile that pays.
_ESSENTIAL = ("attn_mask", "output", "grad_output", *ROW_STATISTICS)
_FIELDS = 6  # Of `sequences.Chunk`.
_BLANK = 4  # The merge's head, which is all zeros. A lane takes as many columns at once.
_SMALL_INPUTS: dict[str, tuple[str, ...]] = {
    "sinks": (HEAD, GROUP),
    **dict.fromkeys(("k_scale", "v_scale"), (HEAD,)),
    **dict.fromkeys(("cu_seq_q", "cu_seq_k", "seqused_k"), (SEQUENCE,)),
    "block_table": (SEQUENCE, PAGE),
}


@dataclass(frozen=True)
class Reading:
    """How the program reads one array: `run` adjacent, aligned elements at a time."""

    name: str
    type: str
    run: int
    has_rows: bool = True
    """False for a mask that is the same for every query."""
    repeat: int = 1
    """How many values of the `head` loop share one of its heads, where keys and values differ in that."""


@dataclass(frozen=True)
class Variant:
    """`inputs` are query, key, value, any mask, and what else is given; a backward pass's own come last."""

    job: Job
    inputs: tuple[Reading, ...]
    batch_rank: int
    heads: int
    group: int
    depth: int
    columns: int
    one_row: bool
    is_causal: bool
    default_scale: bool
    lower_right: bool = False
    """Whether the diagonal of a triangle or a window ends at the last key, wherever it starts."""
    is_large: bool = False
    """Whether it is planned for long sequences that fill the GPU many times. It still takes any."""
    window: tuple[bool, bool] = (False, False)
    """Whether a window ends to the left, and to the right. How far away is known only at run time."""
    softcap: float = 0.0
    scales_values: bool = False
    """Whether `v_scale` is a number, and not an array."""
    splits: bool = False
    """Whether the host chooses into how many parts the keys are split."""
    chunk: int = 0
    """For a packed batch, the most tokens that one slot has."""
    page: int = 0
    """For a paged cache, the tokens of a page."""
    mask_gradient: Literal["", "of scores", "of keys"] = ""
    """Whether a backward pass writes one, with an entry for each score or summed over the rows."""
    is_old: bool = False
    """Whether it is from a plan in version 4 of the format or before, whose results are all contiguous."""

    def has(self, name: str) -> bool:
        return any(each.name == name for each in self.inputs)

    @property
    def rows_of_token(self) -> int:
        """In a chunk. The backward pass gives each head a workgroup, as its rows have statistics to load."""
        return 1 if self.job == "backward" else self.group

    @property
    def type(self) -> str:
        return self.inputs[0].type

    @property
    def mask(self) -> Reading | None:
        return next((each for each in self.inputs if each.name == "attn_mask"), None)

    @property
    def adds_mask(self) -> bool:
        """Whether it has a mask of floats, and not of booleans."""
        return self.mask is not None and self.mask.type != "i8"

    @property
    def has_vast_mask(self) -> bool:
        """Whether its mask can add so much that a log-sum-exp, rounded, no longer shows the count of keys."""
        return self.mask is not None and self.mask.type in ("f32", "bf16")

    @property
    def gives_rest(self) -> bool:
        """Whether `lse_rest` is its third result."""
        return self.job == "forward+lse" and self.has_vast_mask and not self.is_old

    @cached_property
    def batch(self) -> tuple[str, ...]:
        return tuple(f"batch{i}" for i in range(self.batch_rank))

    @cached_property
    def sizes(self) -> dict[str, int | None]:
        """Every loop's size. The program takes those that are None as its first scalars, in this order."""
        is_packed = bool(self.chunk)
        slots = (SLOT, KEY_SLOT) if self.job == "backward" else (SLOT,)
        return {
            **dict.fromkeys((MERGES,) * self.splits),
            **dict.fromkeys((*slots, SEQUENCE) if is_packed else self.batch),
            **dict.fromkeys((PART,) * self.splits),
            HEAD: self.heads,
            GROUP: self.group,
            ROW: 1 if self.one_row and not is_packed else None,
            CHUNK: self.chunk * self.rows_of_token or 1,
            KEY: None,
            DEPTH: self.depth,
            COLUMN: self.columns,
            FIELD: _FIELDS,
            BLANK: _BLANK,
        }

    @cached_property
    def numbers(self) -> tuple[str, ...]:
        """The other integers that the program takes, after the sizes."""
        has_list = bool(self.chunk) and not self.one_row
        wanted = {"left": self.window[0], "right": self.window[1], "halvings": has_list}
        wanted |= dict.fromkeys(("even", "longest"), self.splits)
        wanted |= {"dropped": self.has("seeds"), "has_grad_lse": self.has("grad_lse")}
        return tuple(name for name, is_wanted in wanted.items() if is_wanted)

    def loops_of(self, name: str) -> tuple[str, ...]:
        """The loops that index an input. The last is its innermost dimension."""
        if name in _SMALL_INPUTS:
            return _SMALL_INPUTS[name]
        pages, mask = (PAGE,) * bool(self.page), self.mask
        inner = {
            "query": (GROUP, ROW, DEPTH),
            "key": (*pages, KEY, DEPTH),
            "value": (*pages, KEY, COLUMN),
            "attn_mask": (GROUP, ROW, KEY) if mask and mask.has_rows else (GROUP, KEY),
            "alibi_slopes": (GROUP, *(SEQUENCE,) * bool(self.chunk)),
            "output": (GROUP, ROW, COLUMN),
            "grad_output": (GROUP, ROW, COLUMN),
            "seeds": (GROUP,),
            **dict.fromkeys(ROW_STATISTICS, (GROUP, ROW)),
        }
        return (*self.batch, HEAD, *inner[name])

    @property
    def results(self) -> tuple[tuple[str, ...], ...]:
        """The dimensions of the output and the log-sum-exp, or of the three gradients."""
        of_queries: tuple[str, ...]
        of_keys: tuple[str, ...]
        if self.chunk:
            of_queries, of_keys = (ROW, HEAD, GROUP), (KEY, HEAD)
        else:
            of_queries, of_keys = (*self.batch, HEAD, GROUP, ROW), (*self.batch, HEAD, KEY)
        if self.job == "backward":
            return (*of_queries, DEPTH), (*of_keys, DEPTH), (*of_keys, COLUMN)
        return (*of_queries, COLUMN), self.loops_of("lse")

    @cached_property
    def strided_results(self) -> tuple[tuple[str, ...], ...]:
        """The first results, for which the program takes how many `line`s apart each loop's steps are."""
        if self.one_row or self.chunk or self.is_old:
            return ()
        return self.results[: 3 if self.job == "backward" else 1]

    def strided_loops(self, access: Reading) -> tuple[str, ...]:
        """The loops whose strides the program takes as scalars, after the input's offset."""
        loops, sizes = self.loops_of(access.name), self.sizes
        return tuple(loop for loop in (loops[:-1] if access.run else loops) if sizes.get(loop) != 1)

    def typical_length(self, hardware: Hardware) -> int | None:
        """What the planner is to expect, where its usual guess would not do.

        With wgmma and a narrow head, tiles of 192 rows are a tenth faster than those of 128 on long
        sequences, and up to a third slower on short ones.
        """
        if self.job == "backward" or self.one_row or self.chunk or not family_of(hardware).has_roles:
            return None
        return _LONG if self.is_large and max(self.depth, self.columns) <= _NARROW_HEAD else _SHORT

    def on(self, hardware: Hardware) -> Variant:
        """With chunks that suit the GPU, and without a distinction that would give one program twice."""
        if self.chunk and not self.one_row:
            rows = _CHUNK_ROWS_ON_CDNA if family_of(hardware).hides_vector_work else _CHUNK_ROWS
            return replace(self, chunk=max(1, rows // self.rows_of_token))
        return replace(self, is_large=self.typical_length(hardware) == _LONG)

    def widenings(self) -> Iterator[Variant]:
        """Those that a plan for any length, or for training, has in this variant's place."""
        jobs: list[Job] = [self.job, "forward+lse"] if self.job == "forward" else [self.job]
        masks = [self.mask]
        if mask := self.mask:
            runs = (mask.run, min(mask.run, 1))
            masks += [replace(mask, run=run, has_rows=rows) for run in runs for rows in (mask.has_rows, True)]
        sizes = (self.is_large, not self.is_large)
        for job, one_row, wider, is_large in itertools.product(jobs, (self.one_row, False), masks, sizes):
            inputs = self._inputs_with(wider)
            splits = self.splits and (one_row or bool(self.chunk))
            if one_row == self.one_row or not (any(self.window) or self.chunk):
                yield replace(self, job=job, one_row=one_row, inputs=inputs, is_large=is_large, splits=splits)

    def for_other_lengths(self) -> Iterator[Variant]:
        """Itself, and what it becomes where a mask's rows are aligned otherwise, or the size differs."""
        mask = self.mask
        masks = [replace(mask, run=run) for run in (1, MASK_RUN)] if mask and mask.run else [mask]
        for other, is_large in itertools.product(masks, (False, True)):
            yield replace(self, inputs=self._inputs_with(other), is_large=is_large)

    def _inputs_with(self, mask: Reading | None) -> tuple[Reading, ...]:
        return tuple(mask if mask and each.name == "attn_mask" else each for each in self.inputs)

    def misfit(self, wanted: Variant) -> str | None:
        """Why this variant's program cannot compute a problem of the variant `wanted`, or None if it can."""
        if (ours := self._essentials()) != (theirs := wanted._essentials()):
            differences = (
                f"{name} {ours[name]}, not {theirs[name]}" for name in ours if ours[name] != theirs[name]
            )
            return f"it is for {'; '.join(differences)}"
        if self.one_row and not wanted.one_row:
            return "it is for one query row" + ", and for splits" * bool(self.chunk)
        if wanted.mask_gradient not in ("", self.mask_gradient):
            return "it lacks the gradient of such a mask"
        needs = {each.name: each for each in wanted.inputs}
        for have, need in ((each, needs[each.name]) for each in self.inputs):
            if need.has_rows and not have.has_rows:
                return "it is for a mask that is the same for every query"
            if have.run and not need.run:
                return f"it needs the last dimension of {have.name} to be contiguous"
            if have.run and need.run % have.run:
                return (
                    f"it needs the rows of {have.name} to start and end at multiples of {have.run} elements"
                )
        return None

    def _essentials(self) -> dict[str, object]:
        key, value = self.inputs[1:3]
        causal = ("causal from the lower right" if self.lower_right else "causal") if self.is_causal else None
        return {
            "type": self.type,
            "mask": self.mask.type.replace("i8", "bool") if self.mask else causal,
            "batch dimensions": self.batch_rank,
            "query heads": self.heads * self.group,
            "key and value heads": (self.heads // key.repeat, self.heads // value.repeat),
            "head sizes": (self.depth, self.columns),
            "key and value types": (key.type, value.type),
            "further inputs": [f"{x.name} of {x.type}" for x in self.inputs[3:] if x.name not in _ESSENTIAL],
            "pages of": self.page,
        }

    @staticmethod
    def from_json(stored: dict[str, Any]) -> Variant:
        fields: dict[str, Any] = {**stored, "inputs": tuple(Reading(**each) for each in stored["inputs"])}
        fields["window"] = tuple(stored.get("window", (False, False)))
        return Variant(**{"is_old": True, **fields})
