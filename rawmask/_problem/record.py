"""The records that Python and the kernels exchange. `cuda/problem/records.cuh` mirrors them.

Every kernel, on every backend, takes one argument: a CALL. Addresses are plain integers, and 0
means that an array is absent.
"""

import array
import struct
from typing import Any, TypeAlias

import numpy as np

from rawmask._arrays.device import Array
from rawmask._problem.catalogue import PARAMETERS

MAX_AXES, MAX_PARAMETERS, MAX_LEFT_OUT = 8, 6, 9

# How an operand's bits are to be read. Booleans are UNSIGNED.
UNSIGNED, SIGNED, FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = range(6)

# What a position's mask, sentinels and weight make of it.
DROPPED, KEPT, BAD_DATA = range(3)

# What stands in place of the label of a position that is not kept.
MASKED, BAD = -1, -2


def _record(*fields: tuple[Any, ...]) -> Any:
    return np.dtype(list(fields), align=True)


# An array that is addressed by position. Its axes are merged wherever the strides allow, so a
# contiguous array has one, and a broadcast axis has stride 0.
OPERAND = _record(
    ("address", "i8"),
    ("kind", "i8"),
    ("itemsize", "i8"),
    ("sign", "u8"),  # the sign bit, or 0
    ("one", "u8"),  # for floats, the bits of 1.0
    ("infinity", "u8"),  # magnitudes above these bits are NaN
    ("step", "i8"),  # bytes from one class to the next
    ("axes", "i8"),
    ("sizes", "i8", (MAX_AXES,)),  # the first is left 0: no address depends on it
    ("strides", "i8", (MAX_AXES,)),  # in bytes
)

# An array with a value of a formula's first parameter goes by that parameter's name.
PARAMETER_ARRAYS = tuple(name for name, x in PARAMETERS.items() if x.allows_array)
INPUTS = (
    "input", "target", "mask", "sample_weight", "class_weight", "class_mask", "weight",
    *PARAMETER_ARRAYS, "denominator", "upstream",
)  # fmt: skip

CALL = _record(
    ("input", OPERAND),
    ("target", OPERAND),
    ("mask", OPERAND),
    ("sample_weight", OPERAND),
    ("class_weight", OPERAND),
    ("class_mask", OPERAND),
    # PyTorch's, which multiplies the loss but not the divisor: by position, or by soft class.
    ("weight", OPERAND),
    ("parameter", OPERAND),  # replaces the first parameter, position by position
    ("denominator", OPERAND),
    ("upstream", OPERAND),  # if a position has several, they are `step` apart
    ("gradient", OPERAND),
    # Contiguous outputs and scratch. "Real" is float64 for float64 input, otherwise float32.
    ("summary", "i8"),  # one SUMMARY
    ("value", "i8"),  # one real: the reduced loss
    ("values", "i8"),  # a real for each position, for reduction="none"
    ("labels", "i8"),  # from the counting pass, an int32 for each row: its label, MASKED or BAD
    ("sequence_scales", "i8"),  # a float64 for each sequence: 1 / its weight
    ("slopes", "i8"),  # reals for the backward pass: a few for each row, or Dice's by its table
    # float64 (samples, fields, indices): the sums of `by_axis`, or Dice's OVERLAPS. In Dice's
    # backward pass it holds their gradient, as reals.
    ("table", "i8"),
    ("results", "i8"),  # of a table: a plane for each of a SUMMARY's fields, up to `count`
    ("ticket", "i8"),  # a uint64 that counts the GPU blocks that have finished
    ("partials", "i8"),  # a PARTIAL for each block or chunk
    ("piece_results", "i8"),  # what the pieces of a split row, sequence or table found
    # What may change from call to call.
    ("positions", "i8"),
    ("sequence_length", "i8"),
    ("fixed_denominator", "f8"),  # negative for none
    ("empty", "f8"),
    ("grad_scale", "f8"),
    # The problem.
    ("classes", "i8"),  # 0 for a pointwise loss
    ("indices", "i8"),  # of the table
    ("index_run", "i8"),  # adjacent positions that have the same index
    ("table_mean", "i8"),  # the table's reduction is "mean"
    ("has_labels", "i8"),
    ("averages", "i8"),
    ("keeps_all", "i8"),  # a mean whose divisor is the number of positions
    ("sentinel_count", "i8"),
    ("sentinels", "u8", (9,)),  # as the target's bits; a sentinel of 0.0 brings -0.0 along
    ("ignores_nan", "i8"),
    ("left_out", "i8", (MAX_LEFT_OUT,)),  # the classes that Dice does not score, and then -1
    ("parameters", "f8", (MAX_PARAMETERS,)),  # the formula's
    ("transform", "f8", (4,)),  # of the logits: `inner` and `outer`, then the teacher's
    ("parameters32", "f4", (MAX_PARAMETERS,)),  # so that no GPU loop has to convert them
    ("transform32", "f4", (4,)),
    # How the backend divides the work, from here to the end.
    ("is_backward", "i8"),  # a backward pass: write the gradient, and nothing else
    ("is_counted", "i8"),  # the table has its weights and counts already
    ("samples", "i8"),  # of the table
    ("pieces", "i8"),  # that a row, or a sample's share of the table, is split into
    ("chunk", "i8"),  # positions in one partial sum on the CPU; a piece of a row on a GPU
    ("counting_chunk", "i8"),  # positions that are counted together
    # On the CPU only.
    ("tile_width", "i8"),  # positions in a tile of the columns loop
    ("scratch", "i8"),  # the address of this thread's scratch memory
    ("is_cleared", "i8"),  # the gradient holds zeros already
    # On a GPU only.
    ("counting_pieces", "i8"),  # that a sequence is split into
    ("counts_in_vectors", "i8"),  # only a byte mask can drop a position, and it is aligned
    ("group", "i8"),  # threads that share a row
    ("cache_bytes", "i8"),  # shared memory for each group; in some kernels, for each thread
    ("vectorised", "i8"),  # the layouts allow 16-byte accesses
    ("slices", "i8"),  # of a tile's pixels, each of which has its own sums for Dice
    ("sums_on_chip", "i8"),  # those fit in shared memory
)

SUMMARY = _record(
    ("value", "f8"),  # room for the CALL's `value`, which may be a float32
    ("total", "f8"),
    ("weight", "f8"),
    ("divisor", "f8"),
    ("scale", "f8"),  # d value / d total
    ("count", "i8"),
    ("invalid", "i8"),
)

# On the CPU, which raises for bad data, `invalid` is 1 + the first bad position instead.
PARTIAL = _record(("total", "f8"), ("weight", "f8"), ("count", "i8"), ("invalid", "i8"))

# With `has_entropy`, `values` has a plane of reals for each of these. Three have gradients.
STATS = ("log_prob", "entropy", "log_sum_exp", "maximum", "outcome")
INCORRECT, CORRECT = 1, 2  # the outcome of a row that is not masked

# The fields of a table. TP, FP and FN count true positives, false positives and false negatives.
TOTAL, WEIGHT, COUNT, INDEX_FIELDS = range(4)  # the last is their number
TP, FP, FN, CROSS_ENTROPY, KEPT_WEIGHT, OVERLAPS = range(6)

SLOPE_FIELDS = 4  # reals in a row's Slope
STATISTICS_FIELDS = 8  # reals in the statistics of a piece of a split row

SUMMARY_WORDS = SUMMARY.itemsize // 8
PARTIAL_WORDS = PARTIAL.itemsize // 8

# A CALL is held as 64-bit words, which are several times faster to write than a NumPy record. An
# operand's first word is its address.
Words: TypeAlias = "array.array[int]"
WORD_OF = {name: offset // 8 for name, (_, offset) in CALL.fields.items()}
WORD_OF |= dict.fromkeys(PARAMETER_ARRAYS, WORD_OF["parameter"])
SCHEDULE = slice(WORD_OF["is_backward"], None)
_AS_ONE_VALUE = np.dtype((np.void, CALL.itemsize))
_NUMBERS, _NUMBERS_OFFSET = struct.Struct("qqddd"), 8 * WORD_OF["positions"]


def words_of(record: np.ndarray) -> Words:
    return array.array("q", record.tobytes())


def schedule(**fields: int) -> Words:
    """The words for `record[SCHEDULE]`."""
    return array.array(
        "q", [fields.get(name, 0) for name in CALL.names[CALL.names.index("is_backward") :]]
    )


def with_numbers(template: Words, *numbers: float) -> Words:
    """A copy, with `positions` and the four fields after it."""
    record = template[:]
    _NUMBERS.pack_into(record, _NUMBERS_OFFSET, *numbers)
    return record


def as_argument(record: Words) -> np.ndarray:
    """For a launch. It is the record itself, not a copy: a launch reads its arguments at once."""
    return np.frombuffer(record, _AS_ONE_VALUE)


def summary_field(summary: Array, name: str, dtype: Any = None) -> Array:
    """A view of one field of a SUMMARY, or of several, that are held as float64 words."""
    declared, offset = SUMMARY.fields[name]
    dtype = declared if dtype is None else dtype
    return summary.view(dtype)[..., offset // dtype.itemsize]
