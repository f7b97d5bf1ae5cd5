"""Seeded Hypothesis tests of the first promise: masking equals deleting."""

import numpy as np
import pytest

from tests.table import LOSSES, spoiled

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies


@hypothesis.settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=list(hypothesis.HealthCheck),
)
@hypothesis.given(
    row=st.sampled_from(LOSSES),
    kept=st.lists(st.booleans(), min_size=1, max_size=40),
    classes=st.sampled_from([2, 5, 33, 150]),
    how=st.sampled_from(["mask", "sample_weight"]),
    reduction=st.sampled_from(["mean", "sum"]),
    seed=st.integers(0, 1000),
)
def test_masking_equals_deleting(backend, row, kept, classes, how, reduction, seed):
    kept = np.array(kept)
    arguments, options = row.sample(np.random.default_rng(seed), kept.shape, classes=classes)
    masked = backend.run(
        row.name, *spoiled(arguments, kept), reduction=reduction, **options, **{how: kept}
    )
    deleted = backend.run(row.name, *(x[kept] for x in arguments), reduction=reduction, **options)
    assert (masked.count, masked.weight) == (deleted.count, deleted.weight)
    np.testing.assert_allclose(masked.value, deleted.value, rtol=1e-5)
    np.testing.assert_allclose(
        masked.grad[kept], deleted.grad, atol=1e-5 * abs(deleted.grad).max(initial=0)
    )
    assert not masked.grad[~kept].any()
