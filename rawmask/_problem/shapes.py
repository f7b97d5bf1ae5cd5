"""Shape checks. Nothing is broadcast silently, and each error suggests the likely fix."""

import itertools

from rawmask._arrays.errors import Advice, Keyword, Message, Name, ShapeError, about, either
from rawmask._problem.layout import Shape, without

BY_SEQUENCE = Keyword("reduction", "sequence_mean")
MAX_CLASSES = 2**31 - 1 - 2**16  # the kernels index a row with int32, and step past its end


def class_axis(shape: Shape, axis: int) -> int:
    if not -len(shape) <= axis < len(shape):
        raise ShapeError(f"axis is {axis}, but input has shape {shape}, which has no such axis.")
    if not 0 < shape[axis] <= MAX_CLASSES:
        raise ShapeError(
            f"input has shape {shape}, with {shape[axis]} classes on axis {axis}; "
            f"expected 1 to {MAX_CLASSES}."
        )
    return axis % len(shape)


def position_axes(name: str, axes: Shape, positions: Shape, reduction: str) -> Shape:
    shown = axes if len(axes) > 1 else axes[0]
    if not all(-len(positions) <= axis < len(positions) for axis in axes):
        raise ShapeError(
            f"{name} is {shown}, but the positions have shape {positions}, which has no such axis."
        )
    axes = tuple([axis % len(positions) for axis in axes])
    if len(set(axes)) < len(axes):
        raise ShapeError(f"{name} is {shown}, which names an axis twice.")
    if reduction == "sequence_mean" and 0 in axes:
        raise ShapeError(about(name, f"is {shown}, but ", BY_SEQUENCE, " has the samples there."))
    return axes


def check_labels(input: Shape, labels: Shape, axis: int, soft_loss: str | None = None) -> None:
    expected = without(input, axis)
    if labels == expected:
        return
    fitting = [Keyword("axis", x) for x in range(len(input)) if without(input, x) == labels]
    advice: str
    if fitting:
        advice = Message(" If the classes are on another axis, pass ", either(fitting), ".")
    elif _squeezed(labels) == _squeezed(expected):
        advice = Advice(
            f" Pass target.reshape({expected}).", f" Save the target with shape {expected}."
        )
    elif labels == input:
        index = Advice(f"pass target.argmax({axis})", "save each one's index")
        soft = f" For probabilities, use {soft_loss}." if soft_loss else ""
        advice = Message(" For one-hot labels, ", index, ", and mask those that are all 0.", soft)
    else:
        advice = ""
    found = (
        f"has shape {input} with the classes on axis {axis}, so target should have shape "
        f"{expected}, but it has shape {labels}."
    )
    raise ShapeError(about("input", found, advice))


def check_same(input: Shape, target: Shape, name: str = "target") -> None:
    if input == target:
        return
    equal = "They must be equal."
    if input == (*target, 1) or target == (*input, 1):
        long, short = ("input", name) if len(input) > len(target) else (name, "input")
        leading = ":" if max(len(input), len(target)) == 2 else "..."
        advice = (
            "Broadcasting them would compare every prediction with every target. "
            f"Pass {long}[{leading}, 0] or {short}[{leading}, None]."
        )
    elif len(target) <= len(input) and _fits(target, input[len(input) - len(target) :]):
        advice = Advice(
            "They must be equal; to repeat a target on purpose, use broadcast_to.", equal
        )
    else:
        advice = equal
    raise ShapeError(about("input", f"has shape {input} but {name} has shape {target}. ", advice))


def check_per_position(name: str, shape: Shape, positions: Shape, is_file: bool = False) -> None:
    """A mask or weight has the positions' number of axes, each of full size or of size 1."""
    if shape == positions or (len(shape) == len(positions) and _fits(shape, positions)):
        return
    axes, placements = range(len(positions)), []
    for kept in itertools.combinations(axes, len(shape)):
        if _fits(shape, tuple(positions[axis] for axis in kept)):
            saved = tuple(shape[kept.index(axis)] if axis in kept else 1 for axis in axes)
            index = ", ".join(":" if axis in kept else "None" for axis in axes)
            placements.append(str(saved) if is_file else Message(Name(name), f"[{index}]"))
    lead = "Save it with shape" if is_file else "Say which axes are missing:"
    advice = Message(f" {lead} ", either(dict.fromkeys(placements)), ".") if placements else ""
    found = (
        f"has shape {shape} but the positions have shape {positions}; expected "
        f"{len(positions)} axes, each of the full size or of size 1."
    )
    raise ShapeError(about(name, found, advice))


def check_class_mask(shape: Shape, input: Shape, axis: int) -> None:
    if len(shape) != len(input) or not _fits(shape, input):
        raise ShapeError(
            f"class_mask has shape {shape}; expected ({input[axis]},), or the axes of the input's "
            f"shape {input}, each of the full size or of size 1."
        )


def check_vector(name: str, shape: Shape, length: int, each: str) -> None:
    if shape != (length,):
        raise ShapeError(
            about(name, f"has shape {shape}; expected ({length},), one for each {each}.")
        )


def _fits(shape: Shape, positions: Shape) -> bool:
    return all(size in (1, full) for size, full in zip(shape, positions, strict=True))


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
