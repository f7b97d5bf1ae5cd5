"""DTensors on two gloo ranks, against one process with the whole tensors."""

import multiprocessing
import os

import pytest

from tests.torch.test_torch_adapter import labels, ours, torch, unit

tensor = pytest.importorskip("torch.distributed.tensor")
Shard, Replicate = tensor.Shard, tensor.Replicate
CLASSES = 1001


def objectives():
    allowed, weight, mask = unit(CLASSES) > 0.2, unit(CLASSES), unit(5, 3) > 0.2
    first_half = torch.arange(CLASSES) < 400
    y = labels(5, 3, classes=400)
    allowed[y.clamp(0)] = True
    options = [
        {},
        {"reduction": "none", "mask": mask, "softcap": 2.0},
        {"weight": weight, "label_smoothing": 0.1, "z_loss": 0.01, "class_mask": allowed},
        {"reduction": "sequence_mean", "sample_weight": unit(5, 3), "class_mask": first_half},
        {"denominator": 3.0},
    ]
    for extra in options:
        target = y if "class_mask" in extra else labels(5, 3, classes=CLASSES)
        yield (
            "head",
            lambda x, w, b, y=target, o=extra: ours.linear_cross_entropy(
                x, w, y, linear_bias=b, **o
            ),
        )
        yield "logits", lambda x, y=target, o=extra: ours.cross_entropy(x, y, axis=-1, **o)
    yield "head", lambda x, w, b: sum(ours.linear_token_stats(x, w, y, linear_bias=b))
    yield "logits", lambda x: sum(ours.token_stats(x, y, mask=mask))
    tied = torch.tensor([0, 1, 501] * 5).view(5, 3)  # 501 is the second rank's first class
    yield "logits", lambda x: sum(ours.token_stats(0 * x, tied))


def results(objective, inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    value = objective(*inputs)
    whole = value.full_tensor() if isinstance(value, tensor.DTensor) else value
    whole.sum().backward()
    for x in inputs:
        assert getattr(x.grad, "placements", None) == getattr(x, "placements", None)
    return [
        whole,
        *(x.grad.full_tensor() if isinstance(x, tensor.DTensor) else x.grad for x in inputs),
    ]


def check_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    mesh = tensor.init_device_mesh("cpu", (2,))
    hidden, head, bias = torch.randn(5, 3, 4), torch.randn(CLASSES, 4), torch.randn(CLASSES)

    def spread(x, placement):
        return x if placement is None else tensor.distribute_tensor(x, mesh, [placement])

    for kind, objective in objectives():
        inputs = [hidden, head, bias] if kind == "head" else [hidden @ head.T]
        expected = results(objective, inputs)
        cases = [[Shard(2)], [Shard(0)], [Replicate()]]
        if kind == "head":
            cases = [[x, Shard(0), Shard(0)] for x in (Replicate(), Shard(0), None)]
            cases += [[Shard(0), Replicate(), Replicate()], [None, Shard(1), Replicate()]]
        for placements in cases:
            actual = results(objective, map(spread, inputs, placements))
            torch.testing.assert_close(
                actual,
                expected,
                atol=2e-5,
                rtol=1e-4,
                msg=lambda text, case=placements: f"{case} {text}",
            )

    # Other losses, with their rows sharded.
    x, y, kept = torch.randn(5, 3), torch.randn(5, 3), unit(5, 1) > 0.3
    for objective in (
        lambda x, y: ours.mse_loss(x, y, mask=kept, by_axis=1),
        lambda x, y: ours.cosine_loss(x, y, reduction="sum"),
        lambda x, y: (
            ours.sigmoid_dice_loss(x, y.detach() > 0) + ours.l1_loss(x, y, reduction="none").sum()
        ),
    ):
        actual = results(objective, [spread(x, Shard(0)), spread(y, Replicate())])
        torch.testing.assert_close(actual, results(objective, [x, y]))

    # Under FSDP each rank has a batch of its own, and the head's gradient is their average.
    batches = [
        (hidden[:2], labels(2, 3, classes=CLASSES)),
        (hidden[2:], labels(3, 3, classes=CLASSES)),
    ]
    alone = [
        results(lambda x, w, y=y: ours.linear_cross_entropy(x, w, y), [x, head]) for x, y in batches
    ]
    x, y = batches[rank]
    actual = results(lambda x, w: ours.linear_cross_entropy(x, w, y), [x, spread(head, Shard(0))])
    torch.testing.assert_close(actual, [*alone[rank][:2], (alone[0][2] + alone[1][2]) / 2])

    # No collective carries anything as large as one row of logits.
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    sizes = []

    class Collectives(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            if tensor.DTensor in types:
                return NotImplemented
            if "c10d" in function.namespace:
                sizes.extend(x.numel() for x in tree_leaves(arguments) if torch.is_tensor(x))
            return function(*arguments, **keywords or {})

    y, logits = labels(5, 3, classes=CLASSES), spread(hidden @ head.T, Shard(2)).requires_grad_()
    factors = [spread(x, p).requires_grad_() for x, p in ((hidden, Replicate()), (head, Shard(0)))]
    with Collectives():
        (ours.cross_entropy(logits, y, axis=-1) + ours.linear_cross_entropy(*factors, y)).backward()
    assert 0 < max(sizes) < CLASSES // 2
    with pytest.raises(ValueError, match="classes are sharded"):
        ours.distillation_loss(logits, logits)
    torch.distributed.destroy_process_group()


def test_two_ranks(tmp_path):
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        pool.starmap_async(check_rank, [(0, tmp_path / "store"), (1, tmp_path / "store")], 1).get(
            400
        )
