"""scikit-learn: a scaler and a classifier that learn by partial_fit, each stored with Pickled."""

import sys

import numpy as np
from sklearn.datasets import make_classification
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler

from stepkeeper import Pickled, Run

X, y = make_classification(n_samples=64, n_features=8, random_state=12)
classes = np.unique(y)
rng = np.random.default_rng(12)
scaler = StandardScaler()
clf = MLPClassifier(hidden_layer_sizes=(12,), batch_size=8, learning_rate_init=0.02, random_state=12)

with Run(sys.argv[1], {"scaler": Pickled(scaler), "clf": Pickled(clf), "rng": rng}) as run:
    for epoch in run.epochs(3):
        for rows in run.batches(np.array_split(rng.permutation(len(X)), 4)):
            scaler.partial_fit(X[rows])
            clf.partial_fit(scaler.transform(X[rows]), y[rows], classes=classes)
        print(f"epoch {epoch}: accuracy {clf.score(scaler.transform(X), y):.2f}")

result = [[w.tolist() for w in clf.coefs_ + clf.intercepts_], scaler.mean_.tolist(), clf.t_]
