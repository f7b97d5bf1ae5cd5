"""Moving a linear form's kept rows, with NumPy."""

import numpy as np

from rawmask._backends import KeptRows
from rawmask._problem.call import Call
from rawmask._problem.record import MASKED, summary_field


def compact(call: Call, max_kept: int | None) -> KeptRows:
    """The host knows how many rows are kept, so it has no spare slots and leaves none out."""
    arrays = call.arrays
    rows = np.flatnonzero(arrays["labels"] != MASKED)
    slots, weights = np.full(call.size, MASKED), np.ones(len(rows))
    slots[rows] = np.arange(len(rows))
    if "sample_weight" in arrays:
        weights[:] = np.broadcast_to(arrays["sample_weight"], call.positions).flat[rows]
    if call.sequences and len(rows):
        weights *= arrays["sequence_scales"][rows // (call.size // call.sequences)]
    scale = summary_field(arrays["summary"], "scale")
    largest = weights.max(initial=0, where=np.isfinite(weights)) or 1.0
    numbers = map(np.asarray, (0, 1.0, scale, largest))
    return KeptRows(slots, rows, arrays["labels"][rows], weights, *numbers)


@np.errstate(all="ignore")
def take(
    source: np.ndarray, index: np.ndarray | None, out: np.ndarray, factor: np.ndarray | None
) -> None:
    if factor is not None and factor != 1:
        np.multiply(source, factor, out=source, where=np.isfinite(factor) or source != 0)
    if index is None:
        out[...] = source  # which NumPy skips if they are the same
        return
    is_kept, source = index != MASKED, np.atleast_2d(source)
    out[~is_kept] = 0
    if is_kept.any():  # reshaping a sliced source would copy all of it
        out[is_kept] = source[np.unravel_index(index[is_kept], source.shape[:-1])]
