"""Missing values, as the real libraries hold them."""

from collections import deque

import numpy as np
import pytest

import rawmask as rm
from tests.backends.test_processes import python
from tests.reference import assert_agrees, compute
from tests.table import CROSS_ENTROPY, DISTILLATION, LOSSES, each

ma = np.ma.masked_array
HOLES = np.array([[0, 1, 0, 0], [1, 0, 0, 1], [0, 0, 0, 0]], bool)
X, Y = np.arange(12.0).reshape(3, 4), np.where(HOLES, -999, np.arange(12.0).reshape(3, 4) ** 0.5)
LABELS, LOGITS = [2, None, 0, None], np.sin(np.arange(12.0)).reshape(4, 3)


def assert_scores_the_rest(loss):
    assert_agrees(loss, compute("mse_loss", X, Y, mask=~HOLES), np.float64)


@each([x for x in LOSSES if x is not DISTILLATION])
@pytest.mark.parametrize("reduction", ["mean", "sequence_mean"])
def test_a_missing_target_is_masked_in_every_loss(rng, row, reduction):
    arguments, options = row.sample(rng, HOLES.shape)
    options |= {"reduction": reduction}
    marks = np.zeros(arguments[-1].shape, bool)
    marks.reshape(*HOLES.shape, -1)[..., 0] = HOLES  # one missing number masks its row
    mask, spoiled = np.array([[1, 1, 0, 1]]), np.where(marks, -999, arguments[-1])
    loss = getattr(rm, row.name)(
        *arguments[:-1], ma(spoiled, marks), mask=mask, grad=True, **options
    )
    assert_agrees(loss, compute(row.name, *arguments, mask=mask & ~HOLES, **options), np.float32)


def test_each_argument_may_mark_positions():
    ones = np.ones(X.shape)
    assert_scores_the_rest(rm.mse_loss(X, Y, mask=ma(ones, HOLES), grad=True))
    assert_scores_the_rest(rm.mse_loss(X, Y, sample_weight=ma(ones, HOLES), grad=True))
    assert rm.denominator(ma(Y, HOLES)) == 9
    assert rm.mse_loss(ma(X), Y).count == 12 and rm.mse_loss(1.0, np.ma.masked).count == 0


def test_lists(place):
    rows = list(ma(Y, HOLES))
    for target in (rows, tuple(rows), [list(x) for x in rows], [*rows[:2], Y[2]]):
        assert_scores_the_rest(place.run("mse_loss", X, target))
    assert place.run("cross_entropy", LOGITS, [2, np.ma.masked, 0, 1]).count == 3


def test_netcdf_and_dask(tmp_path):
    netcdf, dask = pytest.importorskip("netCDF4"), pytest.importorskip("dask.array")
    with netcdf.Dataset(tmp_path / "t.nc", "w") as dataset:
        dataset.createDimension("y", 3), dataset.createDimension("x", 4)
        dataset.createVariable("t", "f8", ("y", "x"), fill_value=-999)[:] = Y
    with netcdf.Dataset(tmp_path / "t.nc") as dataset:
        assert_scores_the_rest(rm.mse_loss(X, dataset["t"], grad=True))
        assert rm.mse_loss([X, X], [dataset["t"], dataset["t"]]).count == 18
    assert_scores_the_rest(rm.mse_loss(X, dask.from_array(ma(Y, HOLES), 2), grad=True))


def test_pandas_and_arrow():
    pd, pa = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    expected = compute("cross_entropy", LOGITS, np.array([2, -100, 0, -100]))
    for labels in (
        pd.Series(LABELS, dtype="Int64"),
        pd.array(LABELS, dtype="UInt8"),
        pd.Series(LABELS, dtype="int32[pyarrow]"),
        pa.array(LABELS),
        pa.array([1, *LABELS])[1:],
        pa.chunked_array([LABELS[:1], LABELS[1:]], pa.int8()),
    ):
        assert_agrees(rm.cross_entropy(LOGITS, labels, grad=True), expected, np.float64)
        linear = rm.linear_cross_entropy(LOGITS, np.eye(3), labels)
        assert float(linear) == pytest.approx(expected.value)
        assert rm.token_stats(LOGITS, labels).kept.tolist() == [True, False, True, False]
        assert rm.dice_loss(LOGITS, labels).count == 2
        assert rm.confusion_matrix([2, 1, 1, 1], labels, num_classes=3).accuracy == 0.5
    flags = [True, None, False, True]
    for mask in (pd.Series(flags, dtype="boolean"), pa.array(flags), pa.array(map(bool, flags))):
        assert rm.masked_mean(X[0], mask=mask) == 1.5
    frame = pd.DataFrame(Y).astype("Float64").mask(HOLES)
    for table in (frame, pa.Table.from_pandas(frame)):
        assert_scores_the_rest(rm.mse_loss(X, table, grad=True))
    assert np.isnan(rm.masked_mean(pd.Series([1, np.nan])))  # a plain NaN marks nothing


@pytest.mark.parametrize(
    ("message", "call"),
    [
        (r"input has missing.*\[0, 1\]", lambda x: rm.cross_entropy(x, [0, 1, 2])),
        ("input has missing", lambda x: rm.kl_divergence(x, X)),
        ("teacher has missing", lambda x: rm.distillation_loss(X, x)),
        ("class_weight has missing", lambda x: rm.cross_entropy(X, [0, 1, 2], class_weight=x[0])),
        ("linear_weight has missing", lambda x: rm.linear_cross_entropy(X, x, [0, 1, 2])),
        ("watched array has missing", lambda x: rm.Tape().watch(x)),
        ("grad_out can mark", lambda x: rm.mse_loss(X, X, grad_out=x)),
    ],
)
def test_what_cannot_be_masked_is_refused(message, call):
    with pytest.raises(TypeError, match=message):
        call(ma(X, HOLES))


def test_shape_errors_are_about_the_callers_arrays():
    with pytest.raises(rm.ShapeError, match=r"mask has shape \(4,\)"):
        rm.mse_loss(X, ma(Y, HOLES), mask=np.ones(4))
    with pytest.raises(rm.ShapeError, match=r"target has shape \(4, 3\)"):
        rm.mse_loss(ma(X, HOLES), ma(Y, HOLES).T, mask=~HOLES)


def test_a_missing_prediction_is_bad_data_unless_it_is_masked():
    input, plain = ma(X, HOLES), np.where(HOLES, 0, Y)
    with pytest.raises(rm.DataError, match=r"input\[0, 1\] is missing"):
        rm.mse_loss(input, plain, sample_weight=np.ones((1, 4), np.float32))
    with pytest.raises(rm.DataError, match=r"var\[0, 1\] is missing"):
        rm.gaussian_nll_loss(X, plain, ma(np.ones((1, 4)), HOLES[:1]))
    with pytest.raises(rm.DataError, match=r"input\[1\] is missing"):
        rm.confusion_matrix(ma([0, 1, 0], [0, 1, 0]), [0, 1, 0], num_classes=2)
    for options in (
        {"mask": ~HOLES},
        {"ignore_value": -999},
        {"sample_weight": ~HOLES},
        {"sample_weight": ma(np.ones(X.shape), HOLES)},
    ):
        assert_scores_the_rest(rm.mse_loss(input, Y, grad=True, **options))
    assert_scores_the_rest(rm.mse_loss(input, ma(Y, HOLES), grad=True))
    assert rm.masked_mean(input) == X[~HOLES].mean()


def test_a_missing_prediction_in_a_list_is_bad_data_on_a_gpu(gpu):
    loss = gpu.run("mse_loss", [1.0, np.ma.masked, np.ma.masked], np.ones(3), mask=[1, 1, 0])
    assert loss.invalid == 1 and np.isnan(loss.value)


def test_masks_that_only_the_blocks_know_of():
    dask, xr = pytest.importorskip("dask"), pytest.importorskip("xarray")
    array, rows = pytest.importorskip("dask.array"), ma(Y, HOLES)
    lazy = array.stack([array.from_delayed(dask.delayed(x), (4,), float) for x in rows])
    for target in (lazy, xr.DataArray(lazy), deque(rows)):
        assert_scores_the_rest(rm.mse_loss(X, target, grad=True))


@pytest.mark.parametrize("encoding", [{"_FillValue": -999.0}, {"scale_factor": 0.5}], ids=str)
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_numbers_that_are_not_decoded_are_refused(tmp_path, encoding):
    h5py, zarr, xr = map(pytest.importorskip, ("h5py", "zarr", "xarray"))
    dataset = xr.Dataset({"t": (("y", "x"), np.where(HOLES, np.nan, Y))})
    dataset.t.encoding = encoding
    dataset.to_netcdf(tmp_path / "t.nc")
    with h5py.File(tmp_path / "t.nc") as file:
        stored = [file["t"], xr.load_dataset(tmp_path / "t.nc", mask_and_scale=False).t]
        for version in (2, 3):
            dataset.to_zarr(tmp_path / f"{version}.zarr", zarr_format=version)
            stored.append(zarr.open_array(tmp_path / f"{version}.zarr/t"))
        for target in stored:
            with pytest.raises(TypeError, match=r"xarray\.open_dataset"):
                rm.mse_loss(X, target)
    for name in ("t.nc", "2.zarr", "3.zarr"):
        decoded = xr.load_dataset(tmp_path / name).t
        assert_scores_the_rest(rm.mse_loss(X, decoded, ignore_value=np.nan, grad=True))
    assert rm.mse_loss(X, zarr.array(X)) == 0


def test_polars_and_other_forms_of_pandas():
    pl, pd, xr = map(pytest.importorskip, ("polars", "pandas", "xarray"))
    cells = np.where(HOLES, None, Y).tolist()
    nested = pl.Series(cells, dtype=pl.Array(pl.Float64, 4))
    for target in (nested, pl.DataFrame(cells, orient="row")):
        assert_scores_the_rest(rm.mse_loss(X, target, grad=True))
    with_null_row = pl.Series([*cells, None], dtype=nested.dtype)
    assert rm.mse_loss(np.ones((4, 4)), with_null_row).count == 9
    with pytest.raises(rm.DataError, match=r"input\[1\] is missing"):
        rm.mse_loss(pl.Series([1.0, None, None]), [1.0, 5.0, 9.0])
    assert rm.cross_entropy(LOGITS, xr.DataArray(pd.array(LABELS, dtype="Int64"))).count == 2
    assert np.isnan(rm.masked_mean(pd.Series([1, np.nan]).array))
    flags = pd.Series([True, None, False, True])
    with pytest.raises(TypeError, match=r"dtype object.*mask.convert_dtypes\(\)"):
        rm.masked_mean(X[0], mask=flags)
    assert rm.masked_mean(X[0], mask=flags.convert_dtypes()) == 1.5


def test_none_of_those_libraries_is_imported():
    code = """
import sys, numpy as np, rawmask as rm
rm.masked_mean(np.ma.masked_invalid([1, np.nan]))
print({"pandas", "pyarrow", "xarray", "netCDF4"} & set(sys.modules))
"""
    assert python(code) == "set()\n"


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(("positions", "classes"), [((3, 4), 5), ((3, 4), 1100)])
def test_float_labels(backend, rng, dtype, positions, classes):
    (x, y), _ = CROSS_ENTROPY.sample(rng, positions, classes=classes)
    labels, options = np.where(HOLES, np.nan, y).astype(dtype), {"ignore_index": (np.nan, 2)}
    expected = compute("cross_entropy", x, y, mask=~HOLES, ignore_index=2)
    assert_agrees(backend.run("cross_entropy", x, labels, **options), expected, np.float32)
    assert backend.numpy(rm.denominator(backend.array(labels), **options)) == expected.count
    by_row = backend.run("cross_entropy", x, labels, by_axis=0, **options)
    assert by_row.count.tolist() == expected.kept.sum(1).tolist()
    for bad in (0.5, np.inf, -0.5, 1 + np.finfo(dtype).eps):
        labels[2, 1] = bad
        if backend.on_host:
            with pytest.raises(rm.DataError, match=r"target\[2, 1\] is .*a whole number"):
                rm.cross_entropy(x, labels, **options)
        else:
            assert backend.run("cross_entropy", x, labels, **options).invalid == 1
    with pytest.raises(TypeError, match="ignore_index=nan"):
        backend.call("cross_entropy", x, labels)


def test_float_labels_in_the_other_functions(backend):
    labels, plain = np.array(LABELS, float), np.array([2, -100, 0, -100])
    for name, more in (("dice_loss", ()), ("linear_cross_entropy", (np.eye(3),))):
        ours = backend.call(name, LOGITS, *more, labels, ignore_index=np.nan)
        assert backend.numpy(ours.value) == backend.numpy(
            backend.call(name, LOGITS, *more, plain).value
        )
    confusion = backend.call("confusion_matrix", LOGITS, labels, ignore_index=np.nan)
    assert backend.numpy(confusion.matrix).sum(1).tolist() == [1, 0, 1]


def test_a_loss_off_the_tape_acts_as_a_number():
    loss = rm.mse_loss([1.0, 2.0], [0.0, 0.0])
    assert loss < 3 and not 2 > loss and np.float64(3) > loss and min(np.inf, loss) is loss
    assert (f"{loss:.2f}", round(loss, 1), round(loss / 5, 1), bool(loss)) == (
        "2.50",
        2.5,
        0.5,
        True,
    )
    assert np.asarray(loss) == np.mean([loss, loss]) == np.mean(loss) == np.sqrt(loss * loss) == 2.5
    assert isinstance(np.ones(2) * loss, rm.Variable) and np.isfinite(loss)
    watched = rm.masked_mean(rm.Tape().watch([1.0]))
    for losing in (np.asarray, np.sqrt, np.mean, bool, lambda x: np.stack([loss, x])):
        with pytest.raises(TypeError, match="value"):
            losing(watched)


def test_on_a_gpu_nothing_is_moved_unasked(gpu):
    loss = gpu.call("masked_mean", X)
    with pytest.raises(TypeError, match="on the GPU"):
        np.asarray(loss)
    tape = rm.Tape()
    x = tape.watch(gpu.array(X))
    assert (gpu.numpy(tape.gradient((gpu.array(Y) * x).sum(), x)) == Y).all()
    assert not gpu.numpy(gpu.array(X) < x).any()


def test_scipy_minimises():
    minimize = pytest.importorskip("scipy.optimize").minimize

    def objective(x):
        loss = rm.mse_loss(x, ma(Y, HOLES).ravel(), grad=True)
        return loss, loss.grad

    for method in ("BFGS", "L-BFGS-B", "SLSQP"):
        found = minimize(objective, np.zeros(12), jac=True, method=method, tol=1e-12)
        np.testing.assert_allclose(found.x, np.where(HOLES, 0, Y).ravel(), atol=1e-4)
