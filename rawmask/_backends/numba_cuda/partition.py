"""Dividing a range of a row's classes into aligned 16-byte vectors and single elements.

At 50,257 classes most rows start and end inside a vector. The label's vector is taken singly too,
so that the vector loops need not look for the label.
"""

from typing import NamedTuple

from numba import int32, uint32

from rawmask._backends.jit import inline
from rawmask._backends.jit.kinds import Storage


class Partition(NamedTuple):
    begin: int
    body: int  # the first class of the first vector
    vectors: int
    tail: int
    label_vector: int
    singles: int


@inline
def partition(
    row: int, in_vectors: bool, begin: int, end: int, label: int, storage: Storage
) -> Partition:
    width, size, length = storage.vector.width, storage.size, uint32(end - begin)
    to_boundary = uint32((-(row + begin * size) & 15) // size)
    head = min(to_boundary, length) if in_vectors else length
    rest, body = uint32(length - head), int32(begin + head)
    vectors, tail, offset = int32(rest // width), int32(rest % width), uint32(label - body)
    label_vector = int32(offset // width if offset < uint32(vectors * width) else -1)
    singles = int32(head + tail + (width if label_vector >= 0 else 0))
    return Partition(begin, body, vectors, tail, label_vector, singles)


@inline
def single(parts: Partition, i: int, width: int) -> int:
    past_head = int32(i - (parts.body - parts.begin))
    if past_head < 0:
        return int32(parts.begin + i)
    if past_head < parts.tail:
        return int32(parts.body + parts.vectors * width + past_head)
    return int32(parts.body + parts.label_vector * width + past_head - parts.tail)
