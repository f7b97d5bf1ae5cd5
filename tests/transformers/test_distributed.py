"""`patch`, and the docs' recipe for hidden states, on two gloo ranks."""

import multiprocessing
import os
import warnings

import pytest

from tests.transformers.tiny import batch, tiny, torch

patch = pytest.importorskip("rawmask.transformers").patch
ours = pytest.importorskip("rawmask.torch")
fsdp = pytest.importorskip("torch.distributed.fsdp")


def as_accelerate_shards(model, dtype):
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
    options = {"mesh": mesh, "mp_policy": fsdp.MixedPrecisionPolicy(dtype, output_dtype=dtype)}
    tail, embedding = [model.model.norm, model.lm_head], model.model.embed_tokens
    for layer in model.model.layers:
        fsdp.fully_shard(layer, **options)
    if model.config.tie_word_embeddings:
        tail.insert(1, embedding)
    else:
        fsdp.fully_shard(embedding, **options)
    fsdp.fully_shard(tail, reshard_after_forward=False, **options)
    return fsdp.fully_shard(model, **options)


def train(model, own):
    optimiser, results = torch.optim.SGD(model.parameters(), 0.01), []
    for _ in range(2):
        optimiser.zero_grad()
        output = model(**own, num_items_in_batch=7)
        output.loss.backward()
        gradients = [x.grad.full_tensor().flatten() for x in model.parameters()]
        results += output.loss.float(), torch.cat(gradients)
        optimiser.step()
    return results, output.logits


def check_fsdp(own):
    for is_tied, dtype in ((False, None), (True, None), (True, torch.bfloat16)):
        plain, patched = (
            as_accelerate_shards(change(tiny("llama", tie_word_embeddings=is_tied)), dtype)
            for change in (lambda x: x, patch)
        )
        (expected, _), (actual, logits) = train(plain, own), train(patched, own)
        assert logits is None
        for a, b in zip(actual, expected, strict=True):
            assert (a - b).norm() <= (5e-2 if dtype else 1e-4) * b.norm()
    with pytest.raises(ValueError, match="Patch it first"):
        patch(plain)


def check_hidden_states(own):
    def gradients(wrapped, model, tokens):
        output = wrapped(tokens, output_hidden_states=True, logits_to_keep=1)
        stats = ours.linear_token_stats(output.hidden_states[-1], model.lm_head.weight, tokens)
        stats.log_prob.mean().backward()
        return [x.grad for x in model.parameters()]

    model, whole = tiny("llama"), tiny("llama")
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    torch.testing.assert_close(
        gradients(wrapped, model, own["input_ids"]), gradients(whole, whole, batch()["input_ids"])
    )
    with pytest.raises(ValueError, match="Patch it first"):
        patch(wrapped)


def on_rank(rank, path):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.filterwarnings("error", "rawmask")
    torch.distributed.init_process_group("gloo", f"file://{path}", rank=rank, world_size=2)
    own = {name: x[rank : rank + 1] for name, x in batch().items()}
    check_fsdp(own), check_hidden_states(own)
    torch.distributed.destroy_process_group()


def test_two_ranks(tmp_path):
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        pool.starmap_async(on_rank, [(i, tmp_path / "store") for i in range(2)], 1).get(600)
