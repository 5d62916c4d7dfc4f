"""The record that describes a layer to the kernel. Sizes are read at run time, so one kernel serves them all."""

import numpy as np

# The plain types, by the names that torch and the table of formats give them. A *kind* is an index into this.
KINDS = ("float32", "float16", "bfloat16")
FLOAT32, FLOAT16, BFLOAT16 = range(len(KINDS))


def _integers(*names: str) -> list[tuple[str, type]]:
    return [(name, np.int64) for name in names]


# As formats/layout.py has them.
SIDE_LAYOUT = ("dim", "width", "scales_per_row", "token_offsets", "scales_at", "offsets_at", "statistics_at", "nbytes")
SIDE = np.dtype(
    [
        *_integers(*SIDE_LAYOUT),
        *_integers("page_reader", "ring_reader"),  # addresses of functions of jit/packed.py or jit/plain.py
        *_integers("rotation_block", "signs"),  # `signs` points to a float32 a channel, which also normalizes
        ("zero", np.float32),  # the middle of the codes, or of the table's entries
        ("limit", np.float32),  # the largest 16-bit factor whose products with codes cannot overflow their sum
    ]
)

PLAN = np.dtype(
    [
        ("k", SIDE),
        ("v", SIDE),
        *_integers("kind", "page_bytes", "splits"),
        *_integers("parallel", "work"),  # addresses of functions: see threads.py and jit/launch.py
        *_integers("stage", "page_hook", "finish_hook"),  # see kernels/refine.py, and the functions of jit/refine.py
    ]
)

# For jit/unpack.py. It starts with the count of sides that threads have claimed.
UNPACKING = np.dtype(
    [*_integers("claimed", "count", "page_bytes", "pages", "k_rows", "v_rows"), ("k", SIDE), ("v", SIDE)]
)
