"""A stream from the datasets library, shuffled through a buffer and reseeded for each epoch."""

import sys

import torch
from datasets import Dataset
from torch import nn
from torch.utils.data import DataLoader

from stepkeeper import Run

torch.manual_seed(21)
columns = {"input_ids": torch.randint(20, (16, 5)).tolist(), "label": torch.randint(2, (16,)).tolist()}
stream = Dataset.from_dict(columns).to_iterable_dataset(num_shards=2).shuffle(seed=21, buffer_size=6)
stream = stream.with_format("torch")
loader = DataLoader(stream, batch_size=4)
model = nn.Sequential(nn.EmbeddingBag(20, 8), nn.Dropout(0.2), nn.Linear(8, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)

with Run(sys.argv[1], {"model": model, "optimizer": optimizer}) as run:
    for epoch in run.epochs(3):
        stream.set_epoch(epoch)
        for batch in run.batches(loader):
            loss = nn.functional.cross_entropy(model(batch["input_ids"]), batch["label"])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

result = [p.tolist() for p in model.parameters()]
