"""Each refusal names the argument, what it was, what was expected, and the likely fix."""

import sys
from types import ModuleType

import numpy as np
import pytest

import rawmask as rm
from rawmask._arrays import device as _device
from tests import backends

X, Y = np.zeros((4, 3)), np.zeros(4, int)
IMAGE, PIXELS = np.zeros((2, 3, 5, 5)), np.zeros((2, 5, 5), int)


def watched(array):
    return rm.Tape().watch(array)


REFUSALS = [
    (
        rm.ShapeError,
        r"mse_loss: input has shape \(7, 1\) but target has shape \(7,\)"
        r".*input\[:, 0\] or target\[:, None\]",
        lambda: rm.mse_loss(np.zeros((7, 1)), np.zeros(7)),
    ),
    (
        rm.ShapeError,
        r"target\[:, 0\] or input\[:, None\]",
        lambda: rm.l1_loss(np.zeros(7), np.zeros((7, 1))),
    ),
    (rm.ShapeError, r"target has shape \(\)", lambda: rm.mse_loss(X, 0)),
    (
        rm.ShapeError,
        r"mask\[:, None\] or mask\[None, :\]",
        lambda: rm.mse_loss(X[1:], X[1:], mask=[1, 0, 1]),
    ),
    (
        rm.ShapeError,
        r"missing: sample_weight\[None, :\]\.",
        lambda: rm.mse_loss(X, X, sample_weight=[1, 0, 1]),
    ),
    (
        rm.ShapeError,
        r"mask has shape \(4, 3\) but the positions have shape \(4,\)",
        lambda: rm.cross_entropy(X, Y, mask=X),
    ),
    (rm.ShapeError, "pass axis=1", lambda: rm.cross_entropy(IMAGE, PIXELS)),
    (rm.ShapeError, r"target.reshape\(\(4,\)\)", lambda: rm.cross_entropy(X, Y[:, None])),
    (rm.ShapeError, "use soft_cross_entropy", lambda: rm.cross_entropy(X, X.astype(int))),
    (
        rm.ShapeError,
        r"class_weight has shape \(2,\); expected \(3,\)",
        lambda: rm.focal_loss(X, Y, class_weight=[1, 2]),
    ),
    (
        rm.ShapeError,
        r"pos_weight has shape \(4,\); expected \(3,\)",
        lambda: rm.binary_cross_entropy_with_logits(X, X, pos_weight=Y),
    ),
    (rm.ShapeError, "axis is 2", lambda: rm.cross_entropy(X, Y, axis=2)),
    (rm.ShapeError, "0 classes", lambda: rm.cross_entropy(X[:, :0], Y)),
    (rm.ShapeError, "denominator has shape", lambda: rm.masked_mean(X, denominator=Y)),
    (rm.ShapeError, "at least one axis", lambda: rm.masked_mean(1.0, reduction="sequence_mean")),
    (rm.ShapeError, "grad_out has shape", lambda: rm.masked_mean(X, grad_out=np.zeros(12))),
    (
        TypeError,
        "float64; expected integer labels.*int64",
        lambda: rm.cross_entropy(X, Y * 1.0),
    ),
    (TypeError, "input has dtype complex128", lambda: rm.mse_loss(X * 1j, X)),
    (TypeError, "target has dtype complex128", lambda: rm.mse_loss(X, X * 1j)),
    (TypeError, "target is str", lambda: rm.mse_loss(X, "labels.npy")),
    (
        TypeError,
        "pos_weight is NoneType",
        lambda: rm.binary_cross_entropy_with_logits(X, X, pos_weight=None),
    ),
    (TypeError, "input is NoneType", lambda: rm.mse_loss(None, X)),
    (
        TypeError,
        "input has missing values",
        lambda: rm.kl_divergence(np.ma.masked_array(X, True), X),
    ),
    (TypeError, "unknown option 'masks'. Did you mean mask", lambda: rm.mse_loss(X, X, masks=X)),
    (TypeError, "unknown option 'ignore_index'", lambda: rm.mse_loss(X, X, ignore_index=1)),
    (TypeError, "ignore_index is 1.5", lambda: rm.cross_entropy(X, Y, ignore_index=1.5)),
    (TypeError, "axis is 1.0", lambda: rm.cross_entropy(X, Y, axis=1.0)),
    (TypeError, "goes in grad_out", lambda: rm.masked_mean(X, grad=X)),
    (TypeError, "grad_out is list", lambda: rm.masked_mean([1.0], grad_out=[0.0])),
    (TypeError, "grad_out has dtype float32", lambda: rm.masked_mean(X, grad_out=X.astype("f4"))),
    (TypeError, "target is watched.*target.value", lambda: rm.kl_divergence(X, watched(X))),
    (TypeError, "sample_weight is watched", lambda: rm.mse_loss(X, X, sample_weight=watched(X))),
    (
        TypeError,
        "class_weight is watched",
        lambda: rm.cross_entropy(X, Y, class_weight=watched(X[0])),
    ),
    (
        TypeError,
        "pos_weight is watched",
        lambda: rm.binary_cross_entropy_with_logits(X, X, pos_weight=watched(X[0])),
    ),
    (TypeError, "denominator is watched", lambda: rm.mse_loss(X, X, denominator=watched(2.0))),
    (ValueError, "input is not a rectangular array", lambda: rm.masked_mean([[1], [1, 2]])),
    (
        ValueError,
        "label_smoothing is 2; expected 0 to 1",
        lambda: rm.cross_entropy(X, Y, label_smoothing=2),
    ),
    (ValueError, "z_loss is -1", lambda: rm.cross_entropy(X, Y, z_loss=-1)),
    (ValueError, "gamma is nan", lambda: rm.focal_loss(X, Y, gamma=np.nan)),
    (ValueError, "delta is 0", lambda: rm.huber_loss(X, X, delta=0)),
    (ValueError, "alpha is 2", lambda: rm.sigmoid_focal_loss(X, X, alpha=2)),
    (ValueError, "at most 8", lambda: rm.cross_entropy(X, Y, ignore_index=tuple(range(9)))),
    (ValueError, "reduction is 'average'", lambda: rm.masked_mean(X, reduction="average")),
    (ValueError, "backend is 'cuda'", lambda: rm.masked_mean(X, backend="cuda")),
    (
        ValueError,
        "denominator goes with a mean",
        lambda: rm.masked_mean(X, reduction="sum", denominator=2),
    ),
    (ValueError, "denominator is -2", lambda: rm.masked_mean(X, denominator=-2)),
    (ValueError, "no gradient is asked for", lambda: rm.masked_mean(X, grad_scale=2)),
    (ValueError, "input is watched", lambda: rm.masked_mean(watched(X), grad=True)),
    (ValueError, "not C-contiguous", lambda: rm.masked_mean(X, grad_out=np.zeros((3, 4)).T)),
    (
        ValueError,
        "read-only",
        lambda: rm.masked_mean(X, grad_out=np.broadcast_to(X.copy(), X.shape)),
    ),
]


@pytest.mark.parametrize(("error", "message", "call"), REFUSALS, ids=[x[1] for x in REFUSALS])
def test_refusal(error, message, call):
    with pytest.raises(error, match=message):
        call()


def test_the_errors_are_pythons_own_kinds():
    assert issubclass(rm.ShapeError, ValueError) and issubclass(rm.DataError, ValueError)
    assert issubclass(rm.BackendError, RuntimeError)


def test_arrays_never_move_unasked(gpu):
    x = gpu.array(X)
    with pytest.raises(rm.BackendError, match="input is on GPU 0 but target is on the host"):
        rm.mse_loss(x, X)
    with pytest.raises(rm.BackendError, match="needs host arrays"):
        rm.mse_loss(x, x, backend="cpu")
    with pytest.raises(rm.BackendError, match="needs arrays on the GPU"):
        rm.mse_loss(X, X, backend=gpu.name)


def test_arrays_on_two_gpus(emulated):
    x = emulated.array(X)
    with emulated.cupy.cuda.Device(1):
        y = emulated.array(X)
    with pytest.raises(rm.BackendError, match="input is on GPU 0 but target is on GPU 1"):
        rm.mse_loss(x, y)


@pytest.mark.parametrize("name", ["cupy", "numba-cuda"])
@pytest.mark.parametrize("leftover", [None, ModuleType("cupy")], ids=["absent", "empty"])
def test_a_missing_backend_says_what_to_install(monkeypatch, name, leftover):
    monkeypatch.setitem(sys.modules, "cupy", leftover)
    monkeypatch.delitem(sys.modules, "cupy.cuda", raising=False)
    monkeypatch.setattr(_device, "_device", None)
    with pytest.raises(rm.BackendError, match=r"CuPy, which is not installed.*cuda13"):
        rm.mse_loss(X, X, backend=name)


@pytest.mark.skipif(not backends.EMULATED, reason="NVIDIA's compilers are missing")
def test_numba_cuda_gets_the_alias_that_numpy_removed(monkeypatch):
    from rawmask._backends import numba_cuda

    monkeypatch.delattr(np, "row_stack", raising=False)
    numba_cuda.load_compiler()
    assert np.row_stack([[1], [2]]).shape == (2, 1)


def test_a_refusal_does_not_depend_on_earlier_calls():
    rm.cross_entropy([[0.0, 1.0]], [0], ignore_index=(1,))
    for equal in ((1.0,), (True,)):
        with pytest.raises(TypeError, match="expected an integer"):
            rm.cross_entropy([[0.0, 1.0]], [0], ignore_index=equal)


def test_advice_can_be_followed():
    with pytest.raises(rm.ShapeError, match=r"They must be equal\.$"):
        rm.soft_cross_entropy(np.ones((2, 8)), np.ones((2, 10)))
    with pytest.raises(rm.ShapeError, match="broadcast_to"):
        rm.soft_cross_entropy(np.ones((2, 8)), np.ones(8))
    for value in (-1, 0, np.inf):
        with pytest.raises(ValueError, match="expected a finite, positive number"):
            rm.cross_entropy([[0.0, 1.0]], [0], softcap=value)
