"""Which loop a problem gets on the CPU, and how its work is divided."""

import functools
from typing import NamedTuple

from rawmask._backends.cpu import (
    columns,
    confusion,
    count,
    dice,
    pairs,
    pointwise,
    rows,
    sigmoid_dice,
)
from rawmask._backends.cpu.column_tiles import MAX_CLASSES, tile_width
from rawmask._backends.cpu.compiler import Compiled, compiled
from rawmask._backends.cpu.images import MAX_IMAGE_CLASSES
from rawmask._backends.cpu.storage import STORAGES
from rawmask._backends.cpu.tiles import TILE
from rawmask._backends.rounding import divide_up, round_up
from rawmask._problem.call import Problem
from rawmask._problem.record import PARTIAL_WORDS, SHORT_ROW, schedule

CHUNK_ELEMENTS = 2**16  # at least this many share a partial sum
TERMS_PER_ENTRY = 32  # of a chunk's table, which so takes about a byte a position
MAX_CHUNKS = 2**14
FRESH_BYTES = 2**25  # glibc takes an allocation of this size from the system, already zeroed
LARGE_BYTES = 2**24  # an image of this size and its gradient do not stay in the cache
_OWN_LOOPS = {"dice": dice.dice, "sigmoid_dice": sigmoid_dice.sigmoid_dice}


class Chunks(NamedTuple):
    size: int  # positions; it depends on the problem alone, never on the number of threads
    number: int
    elements: int

    @classmethod
    def of(cls, positions: int, elements_each: int, multiple: int, least: int) -> "Chunks":
        least = max(
            least, divide_up(CHUNK_ELEMENTS, elements_each), divide_up(positions, MAX_CHUNKS)
        )
        size = round_up(least, multiple)
        return cls(size, divide_up(positions, size), positions * elements_each)


def _is_large_image(problem: Problem, size: int) -> bool:
    """With long runs of each class, and a formula that `images.py` serves."""
    formula, layout = problem.formula, problem.layouts["input"]
    return (
        formula.has_labels
        and not (formula.weighs_classes or formula.planes or formula.picks_label)
        and problem.real.itemsize == 4
        and problem.classes <= MAX_IMAGE_CLASSES
        and size * problem.classes * problem.dtype.itemsize >= LARGE_BYTES
        and layout.strides[-1] == problem.dtype.itemsize
        and (size, *layout.inner_sizes)[-1] >= 8 * TILE
    )


class CpuPlan:
    def __init__(self, problem: Problem, size: int, sequences: int, samples: int) -> None:
        self.problem, formula, classes = problem, problem.formula, problem.classes
        along_classes = all(problem.layouts[x].has_contiguous_rows for x in ("input", "gradient"))
        self.flags: dict[str, bool] = {}
        own = _OWN_LOOPS.get(formula.kernel or "")
        if not classes:
            self.loop, width = own or pointwise.pointwise, TILE
        elif formula.kernel == "confusion":
            self.loop, width = (
                confusion.confusion,
                tile_width(classes, True) if along_classes else TILE,
            )
        elif not (own or formula.picks_label) and classes > (
            SHORT_ROW if along_classes else MAX_CLASSES
        ):
            self.loop, width = pairs.pairs if formula.kind == "pairs" else rows.rows, 1
        else:  # a short row alone does not fill the vectors
            is_large_image = _is_large_image(problem, size)
            self.loop = own or columns.columns
            width = TILE if formula.picks_label else tile_width(classes, along_classes)
            needs_every_slot = problem.table or formula.planes or formula.picks_label
            compacts = not (is_large_image or needs_every_slot)
            self.flags = {"is_large_image": is_large_image, "compacts": compacts}
            self.flags["scales_by_class"] = bool(own)
        # Only a gradient needs the count first. These loops are short enough to notice that pass.
        is_short = self.loop in (pointwise.pointwise, confusion.confusion) or formula.picks_label
        self.loop_can_count = is_short and problem.reduction != "sequence_mean"
        sequence = size // sequences if sequences and size else TILE
        least = TERMS_PER_ENTRY * problem.table_shape[1] if problem.table else 0
        self.counting = Chunks.of(size, 1, sequence, least)
        self.summing = Chunks.of(size, max(classes, 1), width, least)
        pieces = divide_up(size // max(samples, 1), self.summing.size)
        if formula.table:  # a chunk lies within one sample
            self.summing = self.summing._replace(number=samples * pieces)
        self.partial_words = max(self.counting.number, self.summing.number) * PARTIAL_WORDS
        self.zeros_are_free = size * classes * problem.dtype.itemsize >= FRESH_BYTES
        self.zeros_are_free |= problem.formula.picks_label  # whose gradient is nearly all zeros
        self.schedule = schedule(
            chunk=self.summing.size,
            counting_chunk=self.counting.size,
            tile_width=width,
            pieces=pieces,
            samples=samples,
        )

    @functools.cached_property
    def compiled_count(self) -> Compiled:
        return self.counting_loop(is_alone=False)

    def counting_loop(self, is_alone: bool) -> Compiled:
        """Unless it `is_alone`, the loop that reads the class mask anyway checks the labels."""
        problem, formula = self.problem, self.problem.formula
        return compiled(
            count.count_chunks,
            has_rows=problem.classes > 0,
            has_sequences=problem.reduction == "sequence_mean",
            masks_labels=is_alone and formula.masks_classes and formula.has_labels,
            by_index=formula.by_index,
        )

    @functools.cached_property
    def compiled_loop(self) -> Compiled:
        return compiled(
            self.loop, self.problem.formula, STORAGES[self.problem.dtype.name], **self.flags
        )


plan_for = functools.lru_cache(maxsize=512)(CpuPlan)
