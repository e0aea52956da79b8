"""A trainer class that keeps its model, its counters and its history in attributes."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from stepkeeper import Run


class Trainer:
    def __init__(self, dataset):
        self.loader = DataLoader(dataset, batch_size=8, shuffle=True)
        self.model = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 1))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.criterion = nn.MSELoss()
        self.global_step = 0
        self.best_loss = float("inf")
        self.history = []

    def train_step(self, x, y):
        self.global_step += 1
        self.optimizer.param_groups[0]["lr"] = 0.03 * min(1, self.global_step / 6)
        self.optimizer.zero_grad()
        self.criterion(self.model(x), y).backward()
        self.optimizer.step()

    @torch.no_grad()
    def validate(self, x, y):
        self.model.eval()
        loss = self.criterion(self.model(x), y).item()
        self.history.append(loss)
        if loss < self.best_loss:
            self.best_loss = loss

    def fit(self, directory, held_out):
        with Run(directory, {"model": self.model, "optimizer": self.optimizer}) as run:
            run.carry("self.global_step", "self.best_loss", "self.history")  # pasted
            for _ in run.epochs(3):
                self.model.train()
                for batch in run.batches(self.loader):
                    self.train_step(*batch)
                self.validate(*held_out)


torch.manual_seed(3)
features = torch.randn(40, 6)
targets = features.sum(1, keepdim=True)
trainer = Trainer(TensorDataset(features[:32], targets[:32]))
trainer.fit(sys.argv[1], (features[32:], targets[32:]))
result = [[v.tolist() for v in trainer.model.state_dict().values()], trainer.best_loss, trainer.history]
