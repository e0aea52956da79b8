"""The data and the network of the digits examples: scikit-learn's 8x8 digits, and one hidden layer."""

from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

Weights = dict[str, np.ndarray]


class Examples(NamedTuple):
    pixels: np.ndarray
    labels: np.ndarray


def load_data() -> tuple[Examples, Examples]:
    """The training examples, and a quarter of the data held out from them."""
    pixels, labels = load_digits(return_X_y=True)
    pixels = (pixels / 16).astype(np.float32)
    train, held_out = train_test_split(np.arange(len(labels)), stratify=labels, random_state=0)
    return Examples(pixels[train], labels[train]), Examples(pixels[held_out], labels[held_out])


def random_batch(examples: Examples, rng: np.random.Generator, size: int = 32) -> Examples:
    rows = rng.integers(len(examples.labels), size=size)
    return Examples(examples.pixels[rows], examples.labels[rows])


def initial_weights(rng: np.random.Generator, hidden: int = 64) -> Weights:
    return {
        "w1": rng.normal(0, (2 / 64) ** 0.5, (64, hidden)).astype(np.float32),
        "b1": np.zeros(hidden, np.float32),
        "w2": rng.normal(0, (2 / hidden) ** 0.5, (hidden, 10)).astype(np.float32),
        "b2": np.zeros(10, np.float32),
    }


def train_step(weights: Weights, batch: Examples, learning_rate: float = 0.1) -> tuple[Weights, float]:
    """One step of gradient descent: the new weights and the loss. The old weights are left as they were."""
    hidden, logits = _forward(weights, batch.pixels)
    logits -= logits.max(axis=1, keepdims=True)
    log_probabilities = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    right = np.arange(len(batch.labels)), batch.labels
    d_logits = np.exp(log_probabilities)
    d_logits[right] -= 1
    d_logits /= len(batch.labels)
    d_hidden = d_logits @ weights["w2"].T * (hidden > 0)
    gradients = {
        "w1": batch.pixels.T @ d_hidden,
        "b1": d_hidden.sum(axis=0),
        "w2": hidden.T @ d_logits,
        "b2": d_logits.sum(axis=0),
    }
    updated = {name: value - learning_rate * gradients[name] for name, value in weights.items()}
    return updated, float(-log_probabilities[right].mean())


def accuracy(weights: Weights, examples: Examples) -> float:
    _, logits = _forward(weights, examples.pixels)
    return float((logits.argmax(axis=1) == examples.labels).mean())


def _forward(weights: Weights, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    hidden = np.maximum(pixels @ weights["w1"] + weights["b1"], 0)
    return hidden, hidden @ weights["w2"] + weights["b2"]
