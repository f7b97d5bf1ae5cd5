"""Labelled axes that say the pairs are wrong, as the real libraries hold them."""

import numpy as np
import pytest

import rawmask as rm

xr, pd = pytest.importorskip("xarray"), pytest.importorskip("pandas")
GRID = {"time": pd.date_range("2020", periods=3), "lat": [0.1, 0.2, 0.3], "lon": [0, 120, 240]}
FIELD = xr.DataArray(np.sin(np.arange(27.0)).reshape(3, 3, 3), GRID)
FRAME = pd.DataFrame(np.sin(np.arange(9.0)).reshape(3, 3), list("abc"), list("xyz"))


def refusal(function, *arguments, **options):
    with pytest.raises(rm.ShapeError) as caught:
        function(*arguments, **options)
    return str(caught.value)


def test_dimensions_pair_by_name():
    turned = FIELD.transpose("time", "lon", "lat")
    for a, b in ((FIELD, turned), (FIELD.variable, turned.variable)):
        assert "target.transpose('time', 'lat', 'lon')" in refusal(rm.mse_loss, a, b)
    renamed = FIELD.sortby("lat", False).rename(lat="latitude")
    assert "target.rename({'latitude': 'lat'})" in refusal(rm.mse_loss, FIELD, renamed)
    assert "sortby('lat')" in refusal(rm.mse_loss, FIELD, renamed.rename({"latitude": "lat"}))
    logits = FIELD.expand_dims(kind=3, axis=1)
    assert "transpose" in refusal(rm.confusion_matrix, logits, turned > 0, axis=1)
    assert "class axis" in refusal(rm.cross_entropy, logits, FIELD > 0)
    assert rm.cross_entropy(logits, FIELD > 0, axis=1).count == 27
    assert rm.mse_loss(FIELD, xr.DataArray(FIELD.values)) == 0  # whose dimensions have no names
    with pytest.raises(TypeError, match="Dataset"):
        rm.mse_loss(FIELD, FIELD.to_dataset(name="t"))


def test_coordinates_are_equal():
    for a, b, name in (
        (FIELD, FIELD.assign_coords(lon=[-180, -60, 60]), "lon"),
        (FIELD[1:], FIELD[:-1], "time"),
        (FIELD[1:2], FIELD[:1], "time"),
        (FIELD, FIELD.assign_coords(lat=FIELD.lat + 1e-5), "lat"),
        (*(FIELD.assign_coords(time=2**40 + np.arange(3) + k) for k in (0, 1.0)), "time"),
        (FIELD.stack(cell=("lat", "lon")), FIELD.stack(cell=("lon", "lat")), "cell"),
    ):
        assert f"coordinate '{name}'" in refusal(rm.mse_loss, a, b)
        assert rm.mse_loss(a, b.values).count == a.size
    mask = FIELD.sortby("lat", False) > 0
    assert "target and mask differ" in refusal(rm.mse_loss, FIELD.values, FIELD, mask=mask)
    assert rm.mse_loss(FIELD[2:], FIELD[2:], mask=FIELD[:1] < 9).count == 9  # a static mask


def test_the_advice_keeps_every_float32_latitude():
    field = xr.DataArray(np.arange(1801.0), {"lat": np.linspace(-90, 90, 1801)})
    other = field.assign_coords(lat=field.lat.astype("f4"))[::-1]
    assert "apply .sortby('lat') to both" in refusal(rm.mse_loss, field, other)
    loss = rm.mse_loss(field.sortby("lat"), other.sortby("lat"), ignore_value=np.nan)
    assert (loss.value, loss.count) == (0, 1801)


def test_netcdf_variables(tmp_path):
    netcdf = pytest.importorskip("netCDF4")

    def opened(field, units="days since 2020-01-01"):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.nc"
        field.to_dataset(name="t").to_netcdf(path, encoding={"time": {"units": units}})
        return netcdf.Dataset(path)["t"]

    first, later = opened(FIELD), FIELD.assign_coords(time=FIELD.time + np.timedelta64(1, "D"))
    for same in (FIELD, opened(FIELD, "hours since 1900-01-01")):
        assert rm.mse_loss(first, same) == 0
    assert "transpose" in refusal(rm.mse_loss, first, opened(FIELD.transpose("time", "lon", "lat")))
    assert "'lat'" in refusal(rm.mse_loss, first, opened(FIELD.sortby("lat", False)))
    assert "'time'" in refusal(rm.mse_loss, first, opened(later, "days since 2020-01-02"))


def test_a_shared_label_is_at_the_same_place():
    pl, pa = pytest.importorskip("polars"), pytest.importorskip("pyarrow")
    kinds = (lambda x: x), pl.from_pandas, lambda x: pa.Table.from_pandas(x, preserve_index=False)
    pairs = [(a(FRAME), b(FRAME[list("yxz")])) for a in kinds for b in kinds]
    plain = FRAME.reset_index(drop=True)
    pairs += [(FRAME.x, FRAME.x[::-1]), (plain, plain[::-1]), (plain[::-1].x, plain.x)]
    for input, target in pairs:
        advice = refusal(rm.mse_loss, input, target).split("Pass ")[1].split(". ")[0]
        assert rm.mse_loss(input, eval(advice, {"input": input, "target": target})) == 0
    assert "Keep only the labels" in refusal(rm.mse_loss, FRAME.x[1:], FRAME.x[:-1])
    assert "class_weight" in refusal(
        rm.cross_entropy, FRAME, [0, 1, 2], class_weight=FRAME.loc["a"][::-1]
    )
    assert "attention_mask" in refusal(rm.next_token_labels, FRAME > 0, (FRAME > 0)[::-1])
    for a, b in (
        (FRAME.x[::-1], plain.x),
        (plain.x, plain.x.set_axis([7, 0, 1])),  # as after a split of the rows
        (FRAME, FRAME.add_prefix("true ")),
        (FRAME.stack(), pd.Series(np.ones(9))),
    ):
        assert rm.mse_loss(a, b).count == a.size
