"""Plain numpy: momentum by hand, with the data shuffled in place at the top of each epoch."""

import sys

import numpy as np

from stepkeeper import Run

np.random.seed(13)
features = np.random.randn(32, 20)
data = np.column_stack([features, features[:, :5].argmax(1)])
W = np.zeros((20, 5))
velocity = np.zeros_like(W)
batch_size = 8

with Run(sys.argv[1], {"W": W}) as run:
    for epoch in run.epochs(3):
        np.random.shuffle(data)
        for start in run.batches(range(0, len(data), batch_size)):
            batch = data[start : start + batch_size]
            x = batch[:, :-1] + 0.1 * np.random.randn(batch_size, 20)
            probs = np.exp(x @ W)
            probs /= probs.sum(1, keepdims=True)
            probs[np.arange(batch_size), batch[:, -1].astype(int)] -= 1
            velocity = 0.9 * velocity - 0.1 / (1 + epoch) * x.T @ probs / batch_size
            W += velocity

result = W.tolist()
