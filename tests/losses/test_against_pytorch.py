"""The core losses against PyTorch's, wherever it has one, and on its tensors through DLPack."""

import numpy as np
import pytest

import rawmask as rm
from tests.table import BFLOAT16, LOSSES, each

torch = pytest.importorskip("torch")
F = torch.nn.functional


def torchvision_focal(x, y, alpha, gamma, reduction):
    p = torch.sigmoid(x)
    factor = (alpha * y + (1 - alpha) * (1 - y)) * (1 - p * y - (1 - p) * (1 - y)) ** gamma
    losses = factor * F.binary_cross_entropy_with_logits(x, y, reduction="none")
    return losses if reduction == "none" else getattr(losses, reduction)()


def kl_div(x, t, axis, reduction):
    losses = F.kl_div(x.log_softmax(axis), t, reduction="none").sum(axis)
    return losses if reduction == "none" else getattr(losses, reduction)()


PYTORCH = {
    "cross_entropy": lambda x, y, axis, class_weight, **k: F.cross_entropy(
        x, y, torch.tensor(class_weight), **k
    ),
    "soft_cross_entropy": lambda x, t, axis, **k: F.cross_entropy(x, t, **k),
    "kl_divergence": kl_div,
    "mse_loss": F.mse_loss,
    "l1_loss": F.l1_loss,
    "huber_loss": F.huber_loss,
    "binary_cross_entropy": F.binary_cross_entropy,
    "binary_cross_entropy_with_logits": lambda x, y, pos_weight, **k: (
        F.binary_cross_entropy_with_logits(x, y, pos_weight=torch.tensor(pos_weight), **k)
    ),
    "sigmoid_focal_loss": torchvision_focal,
}


@each([row for row in LOSSES if row.name in PYTORCH])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_value_and_gradient(backend, rng, row, reduction):
    (x, target), options = row.sample(rng, (40,))
    options.pop("z_loss", None)
    if row.name == "cross_entropy":
        options["class_weight"], target[::5] = rng.random(7), -100
    kept = rng.random(40) < 0.7
    ours = backend.run(row.name, x, target, mask=kept, reduction=reduction, **options)

    input, target = torch.tensor(x, dtype=torch.float64, requires_grad=True), torch.tensor(target)
    target = target.double() if target.is_floating_point() else target
    theirs = PYTORCH[row.name](input[kept], target[kept], reduction=reduction, **options)
    theirs.sum().backward()
    np.testing.assert_allclose(
        ours.value[kept] if reduction == "none" else ours.value, theirs.detach(), rtol=1e-5
    )
    np.testing.assert_allclose(ours.grad, input.grad, atol=1e-5 * float(input.grad.abs().max()))


def test_the_clamps_of_binary_cross_entropy():
    x = torch.tensor([0.0, 1, 0, 1], requires_grad=True)
    y = torch.tensor([1.0, 0, 0, 1])
    theirs = F.binary_cross_entropy(x, y)
    theirs.backward()
    ours = rm.binary_cross_entropy(x.detach(), y, grad=True)
    np.testing.assert_allclose([float(ours), *ours.grad], [theirs.item(), *x.grad], rtol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [(torch.bfloat16, BFLOAT16), (torch.float16, np.float16), (torch.float32, np.float32)],
)
def test_tensors_come_in_through_dlpack(dtype, expected):
    x = torch.tensor([[1, 9], [3, 9]], dtype=dtype)
    grad_out = torch.zeros(2, dtype=dtype)
    loss = rm.mse_loss(x[:, 0], torch.zeros(2), mask=torch.tensor([False, True]), grad_out=grad_out)
    assert float(loss) == 9 and type(loss.grad) is np.ndarray and loss.grad.dtype == expected
    assert grad_out.tolist() == [0, 6]


def test_a_tensor_that_requires_a_gradient_is_refused():
    with pytest.raises(TypeError, match=r"rawmask\.torch"):
        rm.masked_mean(torch.ones(2, requires_grad=True))
