"""One padded batch with a NaN under its mask: by the usual multiplication, and by rawmask."""

import numpy as np

import rawmask as rm

predictions = np.array([[1.0, 2.0, 3.0], [4.0, np.nan, np.nan]])  # the second sequence is short
targets = np.array([[1.0, 1.0, 1.0], [2.0, 0.0, 0.0]])
mask = rm.length_mask([3, 1], 3)
print(f"Two sequences, padded with NaN: {predictions.tolist()}")

errors = predictions - targets
value, gradient = (errors**2 * mask).sum() / mask.sum(), 2 * errors * mask / mask.sum()
print(f"  multiplied by the mask   loss {value:<5}  gradient {gradient.tolist()}", flush=True)

loss = rm.mse_loss(predictions, targets, mask=mask, grad=True)
print(f"  rawmask.mse_loss         loss {loss:<5}  gradient {loss.grad.tolist()}")
print("0 times NaN is NaN. rawmask leaves masked positions out, so they reach nothing.\n")
