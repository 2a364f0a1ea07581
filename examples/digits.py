"""A small network for scikit-learn's handwritten digits (E. Alpaydin and C. Kaynak, UCI), in plain NumPy."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from sklearn.datasets import load_digits

Layer = dict[str, np.ndarray]

BATCH = 64
RATE = 0.2

_pixels, _labels = load_digits(return_X_y=True)
_order = np.random.default_rng(0).permutation(len(_labels))
IMAGES, LABELS = _pixels[_order] / 16, _labels[_order]
TRAINING = 1437  # the rest is the test set


def new_model(seed: int) -> list[Layer]:
    random = np.random.default_rng(seed)
    return [{"w": random.normal(0, (2 / n) ** 0.5, (n, m)), "b": np.zeros(m)} for n, m in pairwise([64, 128, 64, 10])]


def batch(step: int) -> np.ndarray:
    """The examples of a step, over all ranks. They do not depend on how many ranks there are."""
    return np.random.default_rng(step).choice(TRAINING, BATCH, replace=False)


def forward(model: list[Layer], images: np.ndarray) -> list[np.ndarray]:
    """Each layer's input, and last the logits."""
    values = [images]
    for layer in model:
        output = values[-1] @ layer["w"] + layer["b"]
        values.append(output if layer is model[-1] else np.maximum(output, 0))
    return values


def backward(model: list[Layer], examples: np.ndarray) -> Iterator[Layer]:
    """These examples' share of the batch's gradient, layer by layer from the last."""
    *inputs, logits = forward(model, IMAGES[examples])
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    error = (odds / odds.sum(axis=1, keepdims=True) - np.eye(10)[LABELS[examples]]) / BATCH
    for layer, x in zip(model[::-1], inputs[::-1], strict=True):
        yield {"w": x.T @ error, "b": error.sum(axis=0)}
        error = error @ layer["w"].T * (x > 0)


def apply(model: list[Layer], gradients: list[Layer]) -> None:
    for layer, gradient in zip(model[::-1], gradients, strict=True):
        for name in layer:
            layer[name] -= RATE * gradient[name]


def accuracy(model: list[Layer]) -> float:
    return float(np.mean(forward(model, IMAGES[TRAINING:])[-1].argmax(axis=1) == LABELS[TRAINING:]))


def flatten(model: list[Layer]) -> np.ndarray:
    return np.concatenate([array.ravel() for layer in model for array in layer.values()])
