"""The types of compiled code. They are for the reader and for mypy: Numba infers its own."""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

from rawmask._problem.catalogue import Variant

Real: TypeAlias = float  # float64 for float64 input, otherwise float32
RealType: TypeAlias = type[float]
Element: TypeAlias = Any  # a number as it is stored: a real, or the bits of a half-precision one


class Pointer(Protocol):
    def __getitem__(self, index: int, /) -> Element: ...
    def __setitem__(self, index: int, value: float, /) -> None: ...


class Traits(Variant):
    """A formula as a kernel sees it, where every attribute is known at compile time."""

    function: Callable[..., tuple[Real, ...]]
    is_builtin: bool
    is_pair: bool
    is_cosine: bool
    is_mixture: bool
    transforms: bool
    folds_derivatives: bool  # a term only ever meets its transform's derivative
    teacher: "Traits"
    # The CPU's plan adds these.
    is_large_image: bool
    compacts: bool  # a tile's kept rows are moved together
    scales_by_class: bool  # each class's gradient has a factor of its own
    has_rows: bool
    has_sequences: bool
    masks_labels: bool


class Vector:
    """The elements that a GPU thread moves in one access."""

    width: int
    bytes: int
    word: type[Element]
    words: int
    packed: int  # elements in a word
    unpack: Callable[[Element, Pointer, int], None]
    pack: Callable[[Pointer, int], Element]


class Storage:
    """The input's dtype, and its conversions to and from a real."""

    kind: int
    size: int
    element: type[Element]
    real: RealType
    real_size: int
    is_real: bool
    widen: Callable[[Element], Real]
    narrow: Callable[[Real], Element]
    # On a GPU only.
    bits: type[int]
    real_bits: type[int]
    lowest: Real
    vector: Vector
    real_vector: Vector
