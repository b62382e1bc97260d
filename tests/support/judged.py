"""Two small models before the judge, of which the second has a fault or has none."""

import kit
import numpy as np
from equivalence import with_weights

import acdc

TABLE = np.random.default_rng(0).normal(size=(1000, 4)).astype(np.float32)


def compared(signature, right, other, stored="", **keywords):
    """Both bodies may use `table` and the `stored` constants."""
    texts = (f"g {signature} <float unused = {{0}}{', ' * bool(stored)}{stored}>" for _ in "ab")
    bodies = (f"{head} {{ {body} }}" for head, body in zip(texts, (right, other), strict=True))
    return acdc.compare(
        *(with_weights(kit.parse(text), table=TABLE) for text in bodies), **keywords
    )


def statuses(comparison):
    return [check.status for check in comparison.checks]
