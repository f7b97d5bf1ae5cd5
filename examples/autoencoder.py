"""A masked autoencoder on MNIST, with a fresh mask drawn inside the differentiated function.

The mask is a plain array, so it is a constant to the tape. The loss counts it where it lives, so
nothing indexes a GPU array from the host.
"""

from common import (
    Array,
    Parameters,
    biases,
    compare,
    digits,
    image_grid,
    options,
    save,
    train,
    weights,
    xp,
)

import rawmask as rm

PIXELS, CODE, BATCH, HELD_OUT = 784, 32, 128, 500


def reconstruct(p: Parameters, images: Array) -> Array:
    code = rm.leaky_relu(images @ p["encoder"] + p["encoder_bias"])
    return rm.leaky_relu(code @ p["decoder"] + p["decoder_bias"])


def main() -> None:
    settings = options(__doc__)
    images = xp.asarray(digits()[0])
    held_out, seen = images[:HELD_OUT], images[HELD_OUT:]
    parameters = {
        "encoder": weights(PIXELS, CODE),
        "encoder_bias": biases(CODE),
        "decoder": weights(CODE, PIXELS),
        "decoder_bias": biases(PIXELS),
    }

    def objective(p: Parameters) -> rm.Loss:
        batch = seen[xp.random.randint(0, len(seen), BATCH)]
        mask = xp.random.random(batch.shape) < 0.5
        return rm.mse_loss(reconstruct(p, batch), batch, mask=mask)

    train(objective, parameters, steps=300 if settings.quick else 10_000, rate=0.003)

    rebuilt = reconstruct(parameters, held_out)
    average = xp.broadcast_to(seen.mean(axis=0), held_out.shape)
    compare(
        "MSE",
        float(rm.mse_loss(rebuilt, held_out)),
        float(rm.mse_loss(average, held_out)),
        "the mean image",
    )
    grey = {"cmap": "gray", "vmin": 0, "vmax": 1}
    rows = {"digit": held_out, "reconstruction": rebuilt}
    save(
        image_grid({name: (x[:10].reshape(-1, 28, 28), grey) for name, x in rows.items()}),
        settings.out / "autoencoder.png",
    )


if __name__ == "__main__":
    main()
