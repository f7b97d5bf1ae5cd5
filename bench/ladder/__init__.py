"""Five masked cross-entropy kernels, from the obvious to the shipped: `python -m bench.ladder`."""
