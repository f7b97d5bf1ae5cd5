"""What is timed: a case, its data, and the standard suites."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

# What a target holds.
LABELS, PROBABILITIES, ROWS, NUMBERS = "labels", "probabilities", "rows", "numbers"
_LOSSES = {
    "cross_entropy": ("cross-entropy", LABELS),
    "mse_loss": ("MSE", NUMBERS),
    "binary_cross_entropy_with_logits": ("BCE with logits", NUMBERS),
    "linear_cross_entropy": ("linear cross-entropy", LABELS),
    "focal_loss": ("focal loss", LABELS),
    "nll_loss": ("nll_loss", LABELS),
    "token_stats": ("token_stats", LABELS),
    "dice_loss": ("Dice with cross-entropy", LABELS),
    "confusion_matrix": ("confusion matrix", LABELS),
    "soft_cross_entropy": ("soft cross-entropy", PROBABILITIES),
    "kl_divergence": ("KL divergence", PROBABILITIES),
    "distillation_loss": ("distillation", ROWS),
    "cosine_loss": ("cosine loss", ROWS),
    "l1_loss": ("L1 loss", NUMBERS),
    "huber_loss": ("Huber loss", NUMBERS),
    "smooth_l1_loss": ("smooth L1 loss", NUMBERS),
    "gaussian_nll_loss": ("Gaussian likelihood", NUMBERS),
    "binary_cross_entropy": ("BCE", NUMBERS),
    "sigmoid_focal_loss": ("sigmoid focal loss", NUMBERS),
    "sigmoid_dice_loss": ("sigmoid Dice", NUMBERS),
    "masked_mean": ("masked mean", NUMBERS),
    "fused_mse": ("MSE as a formula", NUMBERS),
    "fused_poisson": ("Poisson as a formula", NUMBERS),
    "fused_tanh": ("a formula with tanh and a power", NUMBERS),
}
LOSSES = tuple(_LOSSES)
EXTRA = object()  # stands for the data's `extra` array
# A case may have one. Each has the loss that it goes with, and its keywords.
OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "softcap": ("cross_entropy", {"softcap": 30.0}),
    "logit_scale": ("cross_entropy", {"logit_scale": 0.3}),
    "label_smoothing": ("cross_entropy", {"label_smoothing": 0.1}),
    "class_weight": ("cross_entropy", {"class_weight": EXTRA}),
    "class_mask": ("cross_entropy", {"class_mask": EXTRA}),
    "full_class_mask": ("cross_entropy", {"class_mask": EXTRA}),  # of the input's shape
    "no_reduction": ("nll_loss", {"reduction": "none"}),
    "beta": ("distillation_loss", {"beta": 0.5}),
    "by_axis": ("mse_loss", {"by_axis": 1}),  # where NaN targets mask
    "sample_weight": ("mse_loss", {"sample_weight": EXTRA}),
}
DTYPES: dict[str, Any] = {
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "float32": np.float32,
    "float64": np.float64,
}
# Loss and gradient in one call; the loss only; forward, then backward.
MODES = ("fused", "loss", "tape")
IGNORED = -100
_BLOCK = 1_000_003


class Data(NamedTuple):
    inputs: list[np.ndarray]  # what is differentiated
    target: np.ndarray  # labels have IGNORED where the mask is False
    mask: np.ndarray
    extra: np.ndarray  # the array of the case's option, or else an empty one


@dataclass(frozen=True)
class Case:
    """The classes are on axis 1. The linear shape is rows, features, classes."""

    loss: str
    shape: tuple[int, ...]
    kept: float = 1.0
    mode: str = "fused"
    dtype: str = "float32"
    option: str = ""
    channels_last: bool = False  # in memory

    def __str__(self) -> str:
        shape = " x ".join(f"{size:,}" for size in self.shape)
        mode = {"fused": "", "loss": ", loss only", "tape": ", through the tape"}[self.mode]
        mode *= self.loss != "confusion_matrix"  # which has no other
        name = _LOSSES[self.loss][0] + (self.option and f" with {self.option}")
        layout = ", channels last" if self.channels_last else ""
        return f"{name}, {shape} {self.dtype}{layout}, {self.kept:.0%} kept{mode}"

    @property
    def flags(self) -> list[str]:
        """Those that make `python -m bench` run it."""
        flags = ["--loss", self.loss, "--shape", *map(str, self.shape), "--kept", str(self.kept)]
        flags += ["--mode", self.mode, "--dtype", self.dtype, "--option", self.option]
        return [*flags, "--channels-last"] if self.channels_last else flags

    @property
    def has_labels(self) -> bool:
        return _LOSSES[self.loss][1] == LABELS

    @property
    def has_classes(self) -> bool:
        return _LOSSES[self.loss][1] != NUMBERS

    @property
    def is_linear(self) -> bool:
        return self.loss == "linear_cross_entropy"

    @property
    def needs_mask(self) -> bool:
        return not self.has_labels and self.option != "by_axis"

    def keywords(self, extra: object, with_option: bool = True) -> dict[str, Any]:
        """Those that rawmask's functions and the adapter's both get, besides the mask."""
        own = OPTIONS[self.option][1] if self.option and with_option else {}
        keywords = {name: extra if x is EXTRA else x for name, x in own.items()}
        if self.option == "by_axis":
            keywords["ignore_value"] = np.nan
        if self.loss == "dice_loss":
            keywords["cross_entropy_weight"] = 1.0
        has_axis = (self.has_classes and not self.is_linear) or self.loss == "sigmoid_dice_loss"
        return keywords | {"axis": 1} if has_axis else keywords

    def data(self) -> Data:
        rng, dtype, kind = np.random.default_rng(0), DTYPES[self.dtype], _LOSSES[self.loss][1]

        def drawn(shape: tuple[int, ...], block: np.ndarray) -> np.ndarray:
            # Rows of a repeated block of odd length differ, and are far quicker to make.
            if not (self.channels_last and shape == self.shape):
                return np.resize(block, shape)
            return np.moveaxis(np.resize(block, (shape[0], *shape[2:], shape[1])), -1, 1)

        def normal(shape: tuple[int, ...], scale: float = 1.0) -> np.ndarray:
            return drawn(shape, (scale * rng.standard_normal(_BLOCK, np.float32)).astype(dtype))

        def uniform(shape: tuple[int, ...], low: float, high: float) -> np.ndarray:
            return drawn(shape, rng.uniform(low, high, _BLOCK).astype(dtype))

        positions, classes = self.shape, 0
        if self.is_linear:
            rows, features, classes = self.shape
            inputs = [normal((rows, features)), normal((classes, features), features**-0.5)]
            positions = (rows,)
        elif self.has_classes:
            inputs, classes = [normal(self.shape, 2.0)], self.shape[1]
            positions = self.shape[:1] + self.shape[2:]
        elif self.loss == "binary_cross_entropy":
            inputs = [uniform(self.shape, 0.01, 0.99)]
        else:
            inputs = [normal(self.shape)]
        if self.loss == "gaussian_nll_loss":
            inputs.append(uniform(self.shape, 0.5, 2))

        mask = drawn(positions, rng.random(_BLOCK, np.float32) < self.kept)
        if kind == LABELS:
            target = np.where(mask, drawn(positions, rng.integers(0, classes, _BLOCK)), IGNORED)
        elif kind == ROWS:
            target = normal(self.shape, 2.0)
        else:
            target = uniform(self.shape, 0, 2 / classes if classes else 1)
        if self.option == "by_axis":
            target[~mask] = np.nan

        extra = np.zeros(0, dtype)
        if self.option.endswith("weight"):
            extra = uniform((classes,) if classes else positions, 0.5, 2)
        elif self.option == "class_mask":
            extra = np.arange(classes) % 8 != 7
            target[target % 8 == 7] = 0
        elif self.option == "full_class_mask":
            extra = drawn(self.shape, rng.random(_BLOCK) < 7 / 8)
            np.put_along_axis(extra, target.clip(0)[:, None], True, 1)
        return Data(inputs, target, mask, extra)

    def least_bytes(self, data: Data, on_gpu: bool = False) -> int:
        """The floor: what no implementation can avoid moving. Masked rows need not be read."""
        size = sum(x.nbytes for x in data.inputs)
        if self.is_linear:
            return 2 * size
        share = data.mask.mean() if self.has_classes and len(self.shape) == 2 else 1
        read = (size + data.extra.nbytes) * share + data.mask.nbytes * self.needs_mask
        if self.loss != "masked_mean":
            read += data.target.nbytes * (1 if self.has_labels else share)
        # Bytes for each position: those of `TokenStats`, or of one loss.
        values = data.mask.size * (
            10 if self.loss == "token_stats" else 4 * (self.option == "no_reduction")
        )
        # These gradients need all the sums first, or their upstream. Only the host can guess that.
        has_two_passes = "dice" in self.loss or self.loss == "token_stats"
        has_two_passes |= on_gpu if self.loss == "gaussian_nll_loss" else self.mode == "tape"
        if self.mode == "loss":
            return int(read + values)
        if has_two_passes:
            return int(2 * (read + values) + size)
        # A mean's gradient needs its divisor first, so what decides that is read twice.
        deciding = [data.mask if self.needs_mask else data.target]
        deciding += [data.extra] * (self.option == "sample_weight")
        return int(read + values + size + sum(x.nbytes for x in deciding))


_WORDS = Case("cross_entropy", (1024, 50_257))
_LINEAR = Case("linear_cross_entropy", (1024, 768, 30_522))
_PIXELS = Case("cross_entropy", (8, 21, 512, 512), 0.9)
_BESIDE = [
    replace(_PIXELS, option="class_mask"),
    replace(_PIXELS, loss="distillation_loss"),
    replace(_PIXELS, loss="cosine_loss"),
    replace(_PIXELS, loss="nll_loss", option="no_reduction"),
    Case("fused_tanh", (2**25,), 0.5),
]
CPU_SUITE = [
    *(replace(_WORDS, kept=kept) for kept in (1.0, 0.5, 0.15)),
    replace(_WORDS, kept=0.15, mode="loss"),
    replace(_WORDS, kept=0.5, mode="tape"),
    *(replace(_WORDS, dtype=dtype) for dtype in ("bfloat16", "float16")),
    Case("cross_entropy", (8, 21, 512, 512), 0.9),
    Case("cross_entropy", (2_000_000, 10), 0.5),
    Case("mse_loss", (2**25,), 0.5),
    Case("binary_cross_entropy_with_logits", (2**25,), 0.5),
    replace(_WORDS, option="softcap"),
    replace(_WORDS, loss="token_stats", mode="tape"),
    replace(_WORDS, loss="distillation_loss", kept=0.5),
    Case("dice_loss", (8, 21, 512, 512), 0.9),
    Case("dice_loss", (2, 14, 96, 96, 96), 0.9),
    Case("mse_loss", (8, 70, 256, 256), 0.9, option="by_axis"),
    Case("gaussian_nll_loss", (2**24,), 0.5, "tape"),
    Case("fused_mse", (2**25,), 0.5),
    Case("fused_poisson", (2**25,), 0.5),
    *(replace(x, mode=mode) for x in _BESIDE for mode in ("loss", "fused")),
    Case("confusion_matrix", (8, 21, 512, 512), 0.9, "loss"),
    Case("mse_loss", (4, 784), 0.5),
    Case("cross_entropy", (8, 10), mode="tape"),
    *(replace(_LINEAR, kept=kept) for kept in (1.0, 0.5, 0.15)),
]
HEADLINE = Case("cross_entropy", (8192, 128_256), 0.5, dtype="bfloat16")
_IMAGES, _LINEAR_ON_GPU = (32, 21, 512, 512), replace(HEADLINE, loss="linear_cross_entropy")
# A run may be cut short, so every loss comes before the second case of any.
GPU_SUITE = [
    HEADLINE,
    Case("mse_loss", (2**27,), 0.5),
    Case("cross_entropy", _IMAGES, 0.9),
    replace(HEADLINE, loss="distillation_loss", shape=(4096, 128_256)),
    replace(_LINEAR_ON_GPU, shape=(8192, 4096, 128_256), kept=0.15),
    Case("dice_loss", _IMAGES, 0.9),
    Case("cross_entropy", (8_000_000, 10), 0.5),
    replace(HEADLINE, loss="token_stats", kept=1.0, mode="tape"),
    Case("mse_loss", (32, 70, 256, 256), 0.9, option="by_axis"),
    Case("fused_poisson", (2**27,), 0.5),
    Case("confusion_matrix", _IMAGES, 0.9, "loss"),
    *(replace(HEADLINE, kept=kept) for kept in (1.0, 0.15)),
    replace(HEADLINE, kept=1.0, option="softcap"),
    replace(_LINEAR_ON_GPU, shape=(8192, 4096, 128_256), kept=1.0),
    *(replace(HEADLINE, shape=(8192, 50_257), kept=kept) for kept in (1.0, 0.5, 0.15)),
    replace(HEADLINE, shape=(4096, 262_144), kept=1.0),
]
# By the files in cuda/ that each one runs, besides `count`. All but `split_rows` far exceed L2.
KERNELS = {
    "cross_entropy": replace(HEADLINE, shape=(2048, 128_256)),
    "pointwise": Case("mse_loss", (2**26,), 0.5),
    "columns": Case("cross_entropy", (16, 21, 512, 512), 0.9),
    "tiles": Case("cross_entropy", (8_000_000, 10), 0.5),
    "rows": Case("kl_divergence", (2048, 32_000), 0.5),
    "pairs": replace(HEADLINE, loss="distillation_loss", shape=(4096, 32_000)),
    "split_rows": Case("cross_entropy", (64, 262_144)),
    "dice, table": Case("dice_loss", (16, 21, 512, 512), 0.9),
    "sigmoid_dice": Case("sigmoid_dice_loss", (16, 21, 512, 512), 0.9),
    "by_index": Case("mse_loss", (16, 70, 256, 256), 0.9, option="by_axis"),
    "confusion": Case("confusion_matrix", (16, 21, 512, 512), 0.9, "loss"),
    "compact, take": Case("linear_cross_entropy", (2048, 1024, 32_000), 0.5),
}
