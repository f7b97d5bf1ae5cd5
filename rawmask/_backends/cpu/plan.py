"""Which loop a problem gets on the CPU, and how its work is divided."""

import functools
from typing import NamedTuple

from rawmask._backends.cpu import columns, count, dice, pairs, pointwise, rows, sigmoid_dice
from rawmask._backends.cpu.compiler import Compiled, compiled
from rawmask._backends.cpu.storage import STORAGES
from rawmask._backends.cpu.tiles import TILE
from rawmask._backends.rounding import divide_up, round_up
from rawmask._problem.call import SHORT_ROW, Problem
from rawmask._problem.catalogue import CATALOGUE, variant
from rawmask._problem.record import PARTIAL_WORDS, schedule

CHUNK_ELEMENTS = 2**16  # at least this many share a partial sum
TERMS_PER_ENTRY = 32  # of a chunk's table, which so takes about a byte a position
MAX_CHUNKS = 2**14
FRESH_BYTES = 2**25  # glibc takes an allocation of this size from the system, already zeroed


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


class CpuPlan:
    def __init__(self, problem: Problem, size: int, sequences: int, samples: int) -> None:
        self.problem, classes = problem, problem.classes
        along_classes = all(problem.layouts[x].has_contiguous_rows for x in ("input", "gradient"))
        self.counter = None
        if problem.formula.has_overlaps:
            self.loop = dice.dice if classes else sigmoid_dice.sigmoid_dice
            tile_width = columns.tile_width(classes) if classes else TILE
        elif not classes:
            self.loop, tile_width = pointwise.pointwise, TILE
        elif problem.formula.kind == "pairs":
            self.loop, tile_width = pairs.pairs, 1
        elif (
            problem.formula.masks_classes
            or problem.formula.picks_label
            or classes > (SHORT_ROW if along_classes else columns.MAX_CLASSES)
        ):
            self.loop, tile_width = rows.rows, 1
        else:  # a short row alone does not fill the vectors
            self.loop, tile_width = columns.columns, columns.tile_width(classes)
        sequence = size // sequences if sequences and size else TILE
        least = TERMS_PER_ENTRY * problem.table[1] if problem.table else 0
        self.counting = Chunks.of(size, 1, sequence, least)
        self.summing = Chunks.of(size, max(classes, 1), tile_width, least)
        pieces = divide_up(size // max(samples, 1), self.summing.size)
        if problem.formula.has_overlaps:  # a chunk lies within one sample
            self.summing = self.summing._replace(number=samples * pieces)
        elif problem.table:
            self.counter = variant(CATALOGUE["masked_mean"], by_index=True)
        self.partial_words = max(self.counting.number, self.summing.number) * PARTIAL_WORDS
        self.zeros_are_free = size * classes * problem.dtype.itemsize >= FRESH_BYTES
        self.zeros_are_free |= problem.formula.picks_label  # whose gradient is nearly all zeros
        self.schedule = schedule(
            chunk=self.summing.size,
            counting_chunk=self.counting.size,
            tile_width=tile_width,
            pieces=pieces,
        )

    @functools.cached_property
    def compiled_count(self) -> Compiled:
        return (
            compiled(count.count_chunks, self.counter)
            if self.counter
            else compiled(count.count_chunks)
        )

    @functools.cached_property
    def compiled_loop(self) -> Compiled:
        return compiled(self.loop, self.problem.formula, STORAGES[self.problem.dtype.name])


plan_for = functools.lru_cache(maxsize=512)(CpuPlan)
