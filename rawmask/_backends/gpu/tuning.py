"""The launch settings. None changes a result beyond rounding; `python -m bench --sweep` times them.

They come from counting registers, shared memory and bytes in flight, not from a measurement.
"""

# name: (value, the others that a sweep tries)
TABLE: dict[str, dict[str, tuple[int, tuple[int, ...]]]] = {
    "cross_entropy": {
        "held": (5, (2, 3, 4)),  # vectors in a thread's registers
        "ahead": (4, (2, 6, 8)),  # vectors on their way to shared memory
        "vectors_per_thread": (16, (4, 8, 32)),  # at most, until a block is full
        "streaming_blocks": (2, (1, 4)),  # that fit a multiprocessor, at least, if no row is held
        "waves": (32, (1, 2, 8)),  # blocks in the grid, for each multiprocessor
    },
    "columns": {
        "threads": (128, (64, 256)),
        "pixels": (4, (1, 2)),  # of a thread, at most
        "cache_bytes": (512, (256, 1024)),  # of a thread; for more classes it takes fewer pixels
        "batch": (4, (2, 8)),  # classes that are read together
        "waves": (64, (8, 16, 256)),
    },
    "tiles": {
        "threads": (256, (64, 128, 512)),
        "bytes_per_thread": (128, (32, 64, 256)),  # of a row, at most
        "waves": (32, (4, 8, 128)),
    },
    "rows": {
        "threads": (256, (128, 512)),  # where rows share a block
        "bytes_per_thread": (128, (64, 256)),  # of a row that has a block
        "waves": (32, (2, 8)),
    },
    "pairs": {
        "threads": (256, (64, 128)),  # where rows share a block
        "rounds": (2, (1, 3)),  # pairs of vectors that a thread has in flight
        "waves": (32, (2, 8)),
    },
    "pointwise": {
        "threads": (256, (128, 512, 1024)),
        "waves": (32, (4, 8, 128)),
    },
    "dice": {
        "threads": (128, (64, 256)),
        "tile_bytes": (32768, (16384, 65536)),  # at most; for more classes, threads share a pixel
        "waves": (8, (4, 16)),
    },
    "by_index": {  # and Dice with a sigmoid
        "threads": (256, (128, 512)),
        "waves": (8, (4, 16)),
    },
    "confusion": {
        "threads": (256, (128, 512, 1024)),
        "waves": (8, (4, 16, 32)),
    },
    "take": {
        "threads": (256, (128, 512)),
        "waves": (32, (8, 128)),
    },
}

# What the plans read. After a change, call `plan_for.cache_clear()`.
SETTINGS = {kernel: {name: x[0] for name, x in rows.items()} for kernel, rows in TABLE.items()}
