"""The records that Python and the kernels exchange. `cuda/include/records.cuh` mirrors them.

Every loss's kernel, on every backend, takes one argument: a `CallRecord`. The classes here only
describe memory, and give compiled code its types. None is ever instantiated.
"""

import array
import inspect
import struct
from collections.abc import Sequence
from typing import Annotated, TypeAlias, get_type_hints

import numpy as np

from rawmask._arrays.device import Array
from rawmask._arrays.dtypes import DType

MAX_AXES, MAX_PARAMETERS, MAX_LEFT_OUT = 8, 6, 9

# Within these, a weight that is rounded to float32 keeps its digits, and leaves room for a loss.
LEAST_WEIGHT, LARGEST_WEIGHT = 2.0**-100, 2.0**100

# A fingerprint has a word for each thread of a warp, from this many of the first operands.
FINGERPRINT_WORDS, FINGERPRINTED, FINGERPRINT_STRIDE = 32, 8, 2654435761

# A missing prediction gets one of these NaNs as its weight. It is then bad data where it is kept.
MISSING = {"input": np.uint64(0x7FF8 << 48 | 1), "var": np.uint64(0x7FF8 << 48 | 2)}

# Up to this many classes, a backward pass computes a row's statistics again. That moves fewer
# bytes than saving them.
SHORT_ROW = 96

# How an operand's bits are to be read. Booleans are UNSIGNED.
UNSIGNED, SIGNED, FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = range(6)

# What a position's mask, sentinels and weight make of it.
DROPPED, KEPT, BAD_DATA = range(3)

# What stands in place of the label of a position that is not kept.
MASKED, BAD = -1, -2


Address: TypeAlias = int  # 0 means that an array is absent
Bits = Annotated[int, "u8"]


class Operand:
    """An array that is addressed by position.

    Its axes are merged wherever the strides allow, so a contiguous array has one. A broadcast axis
    has stride 0.
    """

    address: Address
    kind: int
    itemsize: int
    sign: Bits  # the sign bit, or 0
    one: Bits  # for floats, the bits of 1.0; 1 for booleans, in which any byte but 0 is True
    infinity: Bits  # magnitudes above these bits are NaN
    step: int  # bytes from one class to the next
    axes: int
    sizes: Annotated[Sequence[int], "i8", MAX_AXES]  # no address depends on the first
    strides: Annotated[Sequence[int], "i8", MAX_AXES]  # in bytes


class Inputs:
    input: Operand
    target: Operand
    mask: Operand
    sample_weight: Operand
    class_weight: Operand
    class_mask: Operand
    weight: Operand  # PyTorch's, which multiplies the loss but not the divisor
    parameter: Operand  # replaces the formula's first parameter, position by position
    prediction: Operand  # a class for each position, in place of the input's first maximum
    denominator: Operand
    upstream: Operand  # if a position has several, they are `step` apart


class Outputs:
    """A "real" is a float64 for float64 input, and otherwise a float32."""

    gradient: Operand
    summary: Address  # one Summary
    value: Address  # one real: the reduced loss
    values: Address  # a real for each position, in each of the formula's planes
    second_gradient: Address  # a real for each position: the gradient of the `second_input`
    table: Address  # float64 sums, of shape (samples, fields, indices)
    matrix: Address  # int64 counts, of shape (classes, classes), which a pass adds to
    results: Address  # of a table: a plane for each of a Summary's fields, up to `count`


class Intermediates:
    """What one pass leaves for a later one."""

    labels: Address  # from the counting pass, an int32 for each row: its label, MASKED or BAD
    sequence_scales: Address  # a float64 for each sequence: 1 / its weight
    saved_rows: Address  # the few reals that a long row's gradient needs
    table_gradient: Address  # a real for each of the table's sums
    fingerprint: Address  # on a GPU, of the inputs, by which a backward pass notices a change


class Scratch:
    ticket: Address  # a uint64 that counts the GPU blocks that have finished
    partials: Address  # a Partial for each block or chunk
    piece_results: Address  # what the pieces of a split row, sequence or table found


class Batch:
    """The numbers that may change from call to call."""

    positions: int
    sequence_length: int
    fixed_denominator: float  # negative for none
    empty: float
    grad_scale: float


class Options:
    classes: int  # 0 for a pointwise loss
    has_labels: int
    averages: int
    keeps_all: int  # a mean whose divisor is the number of positions
    sentinel_count: int
    sentinels: Annotated[Sequence[int], "u8", 17]  # as the target's bits; see `sentinel_bits`
    ignores_nan: int
    parameters: Annotated[Sequence[float], "f8", MAX_PARAMETERS]  # the formula's
    transform: Annotated[Sequence[float], "f8", 4]  # `inner` and `outer`, then the teacher's
    parameters32: Annotated[Sequence[float], "f4", MAX_PARAMETERS]  # so that no GPU loop converts
    transform32: Annotated[Sequence[float], "f4", 4]


class TableOptions:
    indices: int
    index_run: int  # adjacent positions that have the same index
    table_mean: int  # the table's reduction is "mean"
    left_out: Annotated[Sequence[int], "i8", MAX_LEFT_OUT]  # indices that are not scored, then -1


class Schedule:
    """How the backend divides the work."""

    is_backward: int  # a backward pass: write the gradient, and nothing else
    is_counted: int  # the table has its weights and counts already
    samples: int  # of the table
    pieces: int  # that a row, or a sample's share of the table, is split into
    chunk: int  # positions behind one partial sum
    counting_chunk: int  # positions that are counted together
    # On the CPU only.
    tile_width: int  # positions in a tile of the columns loop
    scratch: Address  # this thread's scratch memory
    is_cleared: int  # the gradient holds zeros already
    counts_in_loop: int  # no counting pass has gone first
    # On a GPU only.
    counting_pieces: int  # that a sequence is split into
    counts_in_vectors: int  # only a byte mask can drop a position, and it is aligned
    group: int  # threads that share a row
    piece_length: int  # classes in a piece of a row
    group_cache_bytes: int  # shared memory for each group
    thread_cache_bytes: int  # shared memory for each thread
    vectorised: int  # the layouts allow 16-byte accesses
    slices: int  # of a tile's pixels, each of which has its own sums
    sums_on_chip: int  # those fit in shared memory


class CallRecord(Inputs, Outputs, Intermediates, Scratch, Batch, Options, TableOptions, Schedule):
    """All of them, in this order."""


class Summary:
    value: float  # room for the CallRecord's `value`, which may be a float32
    total: float
    weight: float
    divisor: float
    scale: float  # d value / d total
    count: int
    invalid: int


class Partial:
    total: float
    weight: float
    count: int
    invalid: int  # on the CPU, which raises for bad data: 1 + the first bad position


def _dtype_of(kind: type) -> DType:
    if kind in (int, float):
        return np.dtype("i8" if kind is int else "f8")
    if code := getattr(kind, "__metadata__", None):
        return np.dtype((code[0], code[1:]))
    hints = get_type_hints(kind, include_extras=True)
    names = [name for group in kind.__mro__ for name in inspect.get_annotations(group)]
    return np.dtype([(name, _dtype_of(hints[name])) for name in names], align=True)


CALL, OPERAND, SUMMARY, PARTIAL = map(_dtype_of, (CallRecord, Operand, Summary, Partial))

# An array with values of a formula's first parameter goes by that parameter's name.
PARAMETER_ARRAYS = ("var", "pos_weight")
INPUTS = (
    "input", "target", "mask", "sample_weight", "class_weight", "class_mask", "weight",
    *PARAMETER_ARRAYS, "prediction", "denominator", "upstream",
)  # fmt: skip
SAVED = ("summary", "labels", "saved_rows", "sequence_scales")  # for a backward pass

# The planes of `token_stats`. Three have gradients.
STATS = ("log_prob", "entropy", "log_sum_exp", "maximum", "outcome")
INCORRECT, CORRECT = 1, 2  # the outcome of a row that is not masked

# The fields of a table. TP, FP and FN count true positives, false positives and false negatives.
TOTAL, WEIGHT, COUNT, INDEX_FIELDS = range(4)  # the last is their number
TP, FP, FN, CROSS_ENTROPY, KEPT_WEIGHT, DICE_FIELDS = range(6)

SAVED_FIELDS = 4  # reals that are saved of a row with a softmax
STATISTICS_FIELDS = 8  # reals in the statistics of a piece of a split row

SUMMARY_WORDS = SUMMARY.itemsize // 8
PARTIAL_WORDS = PARTIAL.itemsize // 8

# A CALL is held as 64-bit words, which are several times faster to write than a NumPy record. An
# operand's first word is its address.
Words: TypeAlias = "array.array[int]"
WORD_OF = {name: field[1] // 8 for name, field in (CALL.fields or {}).items()}
WORD_OF |= dict.fromkeys(PARAMETER_ARRAYS, WORD_OF["parameter"])
SCHEDULE = slice(WORD_OF["is_backward"], None)
_AS_ONE_VALUE = np.dtype((np.void, CALL.itemsize))
BATCH, BATCH_OFFSET = struct.Struct("qqddd"), 8 * WORD_OF["positions"]
_SUMMARY_FIELDS = {name: field[:2] for name, field in (SUMMARY.fields or {}).items()}


def words_of(record: np.ndarray) -> Words:
    return array.array("q", record.tobytes())


def schedule(**fields: int) -> Words:
    """The words for `record[SCHEDULE]`."""
    return array.array("q", [fields.get(name, 0) for name in inspect.get_annotations(Schedule)])


def as_argument(record: Words) -> np.ndarray:
    """For a launch. It is the record itself, not a copy: a launch reads its arguments at once."""
    return np.frombuffer(record, _AS_ONE_VALUE)


def summary_field(summary: Array, name: str, dtype: DType | None = None) -> Array:
    """A view of one field of a SUMMARY, or of several, that are held as float64 words."""
    declared, offset = _SUMMARY_FIELDS[name]
    dtype = declared if dtype is None else dtype
    return summary.view(dtype)[..., offset // dtype.itemsize]
