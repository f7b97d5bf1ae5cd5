"""What is timed: a case, its data, and the standard suites."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

_SHORT_NAMES = {
    "cross_entropy": "cross-entropy",
    "mse_loss": "MSE",
    "binary_cross_entropy_with_logits": "BCE with logits",
    "linear_cross_entropy": "linear cross-entropy",
    "token_stats": "token_stats",
    "distillation_loss": "distillation",
    "dice_loss": "Dice with cross-entropy",
    "gaussian_nll_loss": "Gaussian likelihood",
    "fused_mse": "MSE as a formula",
    "fused_poisson": "Poisson as a formula",
    "confusion_matrix": "confusion matrix",
}
LOSSES = tuple(_SHORT_NAMES)
OPTIONS = {"softcap": 30.0, "by_axis": 1}  # a case may have one; with by_axis, NaN targets mask
DTYPES: dict[str, Any] = {
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "float32": np.float32,
    "float64": np.float64,
}
# Loss and gradient in one call; the loss only; forward, then backward.
MODES = ("fused", "loss", "tape")
IGNORED = -100


class Data(NamedTuple):
    inputs: list[np.ndarray]  # what is differentiated
    target: np.ndarray  # labels have IGNORED where the mask is False
    mask: np.ndarray


@dataclass(frozen=True)
class Case:
    """For cross-entropy the classes are on axis 1. The linear shape is rows, features, classes."""

    loss: str
    shape: tuple[int, ...]
    kept: float = 1.0
    mode: str = "fused"
    dtype: str = "float32"
    option: str = ""

    def __str__(self) -> str:
        shape = " x ".join(f"{size:,}" for size in self.shape)
        mode = {"fused": "", "loss": ", loss only", "tape": ", through the tape"}[self.mode]
        mode *= self.loss != "confusion_matrix"  # which has no other
        name = _SHORT_NAMES[self.loss] + (self.option and f" with {self.option}")
        return f"{name}, {shape} {self.dtype}, {self.kept:.0%} kept{mode}"

    @property
    def has_labels(self) -> bool:
        others = "token_stats", "dice_loss", "confusion_matrix"
        return self.loss in ("cross_entropy", "linear_cross_entropy", *others)

    @property
    def has_classes(self) -> bool:
        return self.has_labels or self.loss == "distillation_loss"

    @property
    def options(self) -> dict[str, Any]:
        """Those that rawmask's functions and the adapter's both get, besides the mask."""
        options: dict[str, Any] = {self.option: OPTIONS[self.option]} if self.option else {}
        if self.option == "by_axis":
            options["ignore_value"] = np.nan
        if self.loss == "dice_loss":
            options["cross_entropy_weight"] = 1.0
        return options | ({"axis": 1} if self.has_classes and "linear" not in self.loss else {})

    @property
    def needs_mask(self) -> bool:
        return not self.has_labels and self.option != "by_axis"

    def data(self) -> Data:
        rng = np.random.default_rng(0)

        def normal(shape: tuple[int, ...], scale: float = 1.0) -> np.ndarray:
            # Rows of a repeated block of odd length differ, and are far quicker to make.
            block = (scale * rng.standard_normal(1_000_003, np.float32)).astype(DTYPES[self.dtype])
            return np.resize(block, shape)

        if self.loss == "linear_cross_entropy":
            rows, features, classes = self.shape
            inputs = [normal((rows, features)), normal((classes, features), features**-0.5)]
            positions: tuple[int, ...] = (rows,)
        elif self.has_classes:
            inputs, classes = [normal(self.shape, 2.0)], self.shape[1]
            positions = self.shape[:1] + self.shape[2:]
        else:
            inputs, positions = [normal(self.shape)], self.shape

        if self.loss == "gaussian_nll_loss":
            inputs.append(abs(normal(self.shape)) + DTYPES[self.dtype](0.5))

        mask = rng.random(positions, np.float32) < self.kept
        if self.has_labels:
            target = np.where(mask, rng.integers(0, classes, positions), IGNORED)
        elif self.has_classes:
            target = normal(self.shape, 2.0)
        else:
            target = rng.random(positions, np.float32).astype(DTYPES[self.dtype])
            if not self.needs_mask:
                target[~mask] = np.nan
        return Data(inputs, target, mask)

    def least_bytes(self, data: Data) -> int:
        """The floor: what no implementation can avoid moving. Masked rows need not be read."""
        size = sum(x.nbytes for x in data.inputs)
        if self.loss == "linear_cross_entropy":
            return 2 * size
        share = data.mask.mean() if self.has_classes and len(self.shape) == 2 else 1
        read = size * share + data.target.nbytes * (1 if self.has_labels else share)
        read += data.mask.nbytes * self.needs_mask
        mode = "tape" if self.loss == "dice_loss" and self.mode == "fused" else self.mode
        mode = "fused" if self.loss == "gaussian_nll_loss" and mode == "tape" else mode
        return int({"loss": read, "fused": read + size, "tape": 2 * read + size}[mode])


_WORDS = Case("cross_entropy", (1024, 50_257))
_LINEAR = Case("linear_cross_entropy", (1024, 768, 30_522))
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
    Case("confusion_matrix", (8, 21, 512, 512), 0.9, "loss"),
    Case("mse_loss", (4, 784), 0.5),
    Case("cross_entropy", (8, 10), mode="tape"),
    *(replace(_LINEAR, kept=kept) for kept in (1.0, 0.5, 0.15)),
]
GPU_SUITE = [
    *(
        Case("cross_entropy", (8192, classes), kept, dtype="bfloat16")
        for classes in (50_257, 128_256)
        for kept in (1.0, 0.5, 0.15)
    ),
    Case("cross_entropy", (4096, 262_144), dtype="bfloat16"),
    Case("cross_entropy", (32, 21, 512, 512), 0.9),
    Case("cross_entropy", (8_000_000, 10), 0.5),
    Case("mse_loss", (2**27,), 0.5),
    Case("cross_entropy", (8192, 128_256), dtype="bfloat16", option="softcap"),
    Case("token_stats", (8192, 128_256), mode="tape", dtype="bfloat16"),
    Case("distillation_loss", (4096, 128_256), 0.5, dtype="bfloat16"),
    Case("dice_loss", (32, 21, 512, 512), 0.9),
    Case("mse_loss", (32, 70, 256, 256), 0.9, option="by_axis"),
    Case("fused_poisson", (2**27,), 0.5),
    Case("confusion_matrix", (32, 21, 512, 512), 0.9, "loss"),
    *(
        Case("linear_cross_entropy", (8192, 4096, 128_256), kept, dtype="bfloat16")
        for kept in (1.0, 0.15)
    ),
]
