"""The right answers: delete the masked positions, then use the textbook formula in float64.

This shares no code with rawmask. A formula returns its losses, and then the terms whose sum is the
gradient. Where terms cancel, rounding errors follow their sizes and not the sum's.
"""

from types import SimpleNamespace

import ml_dtypes
import numpy as np

from tests.table import LABELLED, SOFT, TEXTBOOK


def log_softmax(x):
    shifted = x - x.max(axis=1, keepdims=True)
    terms = np.exp(shifted)
    terms[np.arange(len(x)), x.argmax(axis=1)] -= 1
    return shifted - np.log1p(terms.sum(axis=1, keepdims=True))


def _softmax_minus(log_p, one_hot):
    return np.where(one_hot, np.expm1(log_p), np.exp(log_p))


def cross_entropy(x, y, class_weight, label_smoothing=0.0, z_loss=0.0):
    log_p, one_hot, w = log_softmax(x), y[:, None] == np.arange(x.shape[1]), class_weight[y]
    loss = -(1 - label_smoothing) * w * log_p[one_hot]
    terms = [(1 - label_smoothing) * w[:, None] * _softmax_minus(log_p, one_hot)]
    if label_smoothing:
        uniform = np.broadcast_to(label_smoothing * class_weight / x.shape[1], x.shape)
        soft_loss, *soft_terms = soft_cross_entropy(x, uniform)
        loss, terms = loss + soft_loss, terms + soft_terms
    if z_loss:
        log_sum_exp = x.max(axis=1) - log_p.max(axis=1)
        loss = loss + w * z_loss * log_sum_exp**2
        terms.append((2 * w * z_loss * log_sum_exp)[:, None] * np.exp(log_p))
    return loss, *terms


def focal_loss(x, y, class_weight, gamma=2.0):
    log_p, one_hot, w = log_softmax(x), y[:, None] == np.arange(x.shape[1]), class_weight[y]
    own = log_p[one_hot]
    miss = -np.expm1(own)
    through_factor = np.where(miss > 0, gamma * miss ** (gamma - 1) * np.exp(own) * own, 0)
    grad = w * (miss**gamma - through_factor)
    return -w * miss**gamma * own, grad[:, None] * _softmax_minus(log_p, one_hot)


def soft_cross_entropy(x, t):
    log_p, mass = log_softmax(x), t.sum(axis=1, keepdims=True)
    loss = -np.where(t == 0, 0, t * log_p).sum(axis=1)
    is_likely = log_p > -0.5
    return loss, mass * _softmax_minus(log_p, is_likely), np.where(is_likely, mass - t, -t)


def kl_divergence(x, t):
    loss, *terms = soft_cross_entropy(x, t)
    return loss + np.where(t == 0, 0, t * np.log(t)).sum(axis=1), *terms


def nll_loss(x, y, class_weight):
    one_hot, w = y[:, None] == np.arange(x.shape[1]), class_weight[y]
    return -w * x[one_hot], -w[:, None] * one_hot


def _times(weight, x):
    return np.where(weight == 0, 0, weight * x)


def distillation_loss(x, y, temperature=1.0, beta=0.0, teacher_logit_scale=1, teacher_softcap=None):
    y, _ = transformed(y, teacher_logit_scale, teacher_softcap)
    log_s, log_t = log_softmax(x / temperature), log_softmax(y / temperature)
    s, t = np.exp(log_s), np.exp(log_t)
    if beta == 0:
        return _times(t, log_t - log_s).sum(axis=1), s / temperature, -t / temperature
    log_m = log_t if beta == 1 else np.logaddexp(np.log(beta) + log_t, np.log1p(-beta) + log_s)
    students, share = _times(s, log_s - log_m).sum(axis=1), 1 - beta or 1
    loss = share * students + beta * _times(t, log_t - log_m).sum(axis=1)
    terms = _times(s, log_s), -_times(s, log_m), -s * students[:, None]
    return loss, *(share / temperature * term for term in terms)


def cosine_loss(x, y, eps=1e-8):
    length, other = (np.linalg.norm(row, axis=1, keepdims=True) for row in (x, y))
    both = np.maximum(length, eps) * np.maximum(other, eps)
    direction = np.where(length > 0, x / length, 0) / np.maximum(length, eps)
    agreeing, opposed = (f(x * y, 0).sum(1, keepdims=True) / both for f in (np.maximum, np.minimum))
    return 1 - (agreeing + opposed)[:, 0], -y / both, agreeing * direction, opposed * direction


def transformed(x, scale, cap):
    """The logits, and their derivatives."""
    if cap is None:
        return scale * x, np.full(x.shape, float(scale))
    capped = np.where(x == -np.inf, x, cap * np.tanh(scale * x / cap))
    return capped, scale / np.cosh(scale * x / cap) ** 2


def _on_logits(formula, x, y, allowed, logit_scale=1.0, softcap=None, **options):
    """Each row by itself if there is a class mask, whose excluded classes are deleted."""
    x, derivatives = transformed(x, logit_scale, softcap)
    if allowed is None:
        losses, *terms = formula(x, y, **options)
        return losses, *(term * derivatives for term in terms)
    losses, all_terms = np.zeros(len(x)), np.zeros((4, *x.shape))
    for i, own in enumerate(allowed):
        target = y[i, own] if y.ndim > 1 else own[: y[i]].sum()
        chosen = {k: v[own] if k == "class_weight" else v for k, v in options.items()}
        (losses[i],), *terms = formula(x[i, own][None], target[None], **chosen)
        all_terms[: len(terms), i, own] = np.concatenate(terms) * derivatives[i, own]
    return losses, *all_terms


def _is_sentinel(target, sentinels):
    found = np.zeros(target.shape, bool)
    for sentinel in [] if sentinels is None else np.array(sentinels, object).ravel():
        if target.dtype.kind in "iub":
            found |= target.astype(object) == sentinel
        else:
            rounded = np.array(sentinel).astype(target.dtype)
            found |= np.isnan(target) if sentinel != sentinel else target == rounded
    return found


@np.errstate(all="ignore")
def compute(name, input, target=None, *, upstream=1.0, **options):
    mask, sample_weight = options.pop("mask", True), options.pop("sample_weight", 1.0)
    reduction, denominator = options.pop("reduction", "mean"), options.pop("denominator", None)
    empty, grad_scale = options.pop("empty", 0.0), options.pop("grad_scale", 1.0)
    target = np.asarray(input if target is None else target)
    x, axis = np.asarray(input).astype(np.float64), None
    if name in LABELLED + SOFT:
        axis = options.pop("axis", -1)
        x = np.moveaxis(x, axis, -1)
        target = np.moveaxis(target, axis, -1) if name in SOFT else target
    positions = x.shape if axis is None else x.shape[:-1]

    weights = np.broadcast_to(np.asarray(sample_weight).astype(np.float64), positions)
    kept = np.broadcast_to(np.asarray(mask) != 0, positions) & (weights != 0)
    if name not in SOFT:
        sentinels = (
            options.pop("ignore_index", -100)
            if name in LABELLED
            else options.pop("ignore_value", None)
        )
        kept = kept & ~_is_sentinel(target, sentinels)
    y = target[kept].astype(np.int64 if name in LABELLED else np.float64)
    weights = divisors = weights[kept]
    if name in LABELLED:
        class_weight = np.asarray(options.pop("class_weight", np.ones(x.shape[-1])))
        options["class_weight"] = class_weight.astype(np.float64)
        divisors = weights * options["class_weight"][y]
    for key in options.keys() & {"pos_weight", "var"}:
        options[key] = np.broadcast_to(options[key], positions)[kept].astype(np.float64)
    if axis is None:
        losses, *terms = TEXTBOOK[name](x[kept], y, **options)
    else:
        if (allowed := options.pop("class_mask", None)) is not None:
            allowed = np.moveaxis(allowed, axis if allowed.ndim > 1 else 0, -1) != 0
            allowed = np.broadcast_to(allowed, x.shape)[kept]
        losses, *terms = _on_logits(globals()[name], x[kept], y, allowed, **options)

    weight = divisors.sum()
    if reduction == "sequence_mean":
        sequence = np.nonzero(kept)[0]
        sums = np.bincount(sequence, divisors, minlength=positions[0])
        weights = np.where(sums[sequence] != 0, weights / sums[sequence], 0)
        weight = (sums != 0).sum()
    value = total = (weights * losses).sum()
    scale = 1.0
    if reduction == "none":
        value = np.zeros(positions)
        value[kept] = weights * losses
    elif reduction != "sum":
        divisor = weight if denominator is None else float(denominator)
        scale = 1 / divisor if divisor else 0.0
        value = total / divisor if divisor else empty if np.isfinite(total) else total

    factors = weights * scale * grad_scale * np.broadcast_to(upstream, positions)[kept]
    factors = factors if axis is None else factors[:, None]
    grad, grad_size = np.zeros(x.shape), np.zeros(x.shape)
    grad[kept], grad_size[kept] = sum(terms) * factors, sum(map(abs, terms)) * abs(factors)
    if axis is not None:
        grad, grad_size = np.moveaxis(grad, -1, axis), np.moveaxis(grad_size, -1, axis)
    return SimpleNamespace(
        value=np.asarray(value),
        total=total,
        weight=weight,
        count=kept.sum(),
        grad=grad,
        grad_size=grad_size,
        kept=kept,
        axis=axis,
    )


def assert_agrees(actual, expected, dtype):
    """Values to 1e-5 relative; each gradient element to 1e-5 of its own terms, plus rounding."""
    dtype = np.dtype(dtype).newbyteorder("=")
    is_double = dtype == np.float64
    tolerance = 1e-11 if is_double else 1e-5
    assert actual.value.dtype == (np.float64 if is_double else np.float32)
    assert actual.value.shape == expected.value.shape
    assert (actual.count, actual.invalid) == (expected.count, 0)
    np.testing.assert_allclose(actual.weight, expected.weight, rtol=1e-12)
    np.testing.assert_allclose(actual.total, expected.total, rtol=tolerance, atol=1e-37)
    np.testing.assert_allclose(actual.value, expected.value, rtol=tolerance, atol=1e-37)
    if actual.grad is None:
        return
    assert actual.grad.shape == expected.grad.shape
    assert actual.grad.dtype.newbyteorder("=") == dtype
    grad, size, info = actual.grad.astype(np.float64), abs(expected.grad), ml_dtypes.finfo(dtype)
    rounding = size * float(info.eps) / 2 + max(float(info.smallest_subnormal), 1e-37)
    np.testing.assert_array_equal(np.isnan(grad), np.isnan(expected.grad))
    excess = np.nan_to_num(abs(grad - expected.grad) - tolerance * expected.grad_size - rounding)
    assert (excess <= 0).all(), f"gradient is off at {np.argwhere(excess > 0)[:5].tolist()}"
    by_position = grad if expected.axis is None else np.moveaxis(grad, expected.axis, -1)
    assert not by_position[~expected.kept].any()


def check(backend, name, input, *arguments, tape=False, **options):
    """Run a loss and its gradient, and compare them with the reference."""
    actual = (backend.through_tape if tape else backend.run)(name, input, *arguments, **options)
    options.pop("grad", None)
    assert_agrees(actual, compute(name, input, *arguments, **options), input.dtype)
    return actual
