"""A recurrent language model: a hidden state reset above the batch loop, and a plain lr that is annealed."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

from stepkeeper import Run


class WordModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.drop = nn.Embedding(9, 4), nn.Dropout(0.3)
        self.lstm, self.head = nn.LSTM(4, 6), nn.Linear(6, 9)

    def forward(self, words, hidden):
        output, hidden = self.lstm(self.drop(self.embed(words)), hidden)
        return self.head(self.drop(output)).flatten(0, 1), hidden


torch.manual_seed(4)
train_data, val_data = torch.randint(9, (21, 3)), torch.randint(9, (11, 3))
model = WordModel()
bptt, lr, best_val_loss = 5, 4.0, None


def train():
    model.train()
    hidden = (torch.zeros(1, 3, 6), torch.zeros(1, 3, 6))
    for i in run.batches(range(0, len(train_data) - 1, bptt)):
        hidden = tuple(h.detach() for h in hidden)
        model.zero_grad()
        logits, hidden = model(train_data[i : i + bptt], hidden)
        F.cross_entropy(logits, train_data[i + 1 : i + 1 + bptt].flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for p in model.parameters():
            p.data.sub_(lr * p.grad)


with Run(sys.argv[1], {"model": model}) as run:
    run.carry("lr", "best_val_loss")  # pasted
    for _ in run.epochs(3):
        train()
        model.eval()
        with torch.no_grad():
            val_loss = F.cross_entropy(model(val_data[:-1], None)[0], val_data[1:].flatten()).item()
        if best_val_loss is None or val_loss < 0.9 * best_val_loss:
            best_val_loss = val_loss
        else:
            lr /= 4

result = [[p.tolist() for p in model.parameters()], lr, best_val_loss]
