"""A GAN with two optimizers, fixed noise for its samples, lists of losses and an iteration counter."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

from stepkeeper import Run

torch.manual_seed(5)
loader = DataLoader(torch.randn(32, 2) * 0.3 + 1, batch_size=8, shuffle=True)
netG = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))
netD = nn.Sequential(nn.Linear(2, 16), nn.LeakyReLU(0.2), nn.Dropout(0.2), nn.Linear(16, 1))
optG = torch.optim.Adam(netG.parameters(), lr=0.01, betas=(0.5, 0.999))
optD = torch.optim.Adam(netD.parameters(), lr=0.01, betas=(0.5, 0.999))
criterion = nn.BCEWithLogitsLoss()
fixed_noise = torch.randn(4, 4)
samples, losses = [], []
iters = 0

with Run(sys.argv[1], {"netG": netG, "netD": netD, "optG": optG, "optD": optD}) as run:
    run.carry("iters", "samples", "losses")  # pasted
    for _ in run.epochs(3):
        for real in run.batches(loader):
            ones, zeros = torch.ones(len(real), 1), torch.zeros(len(real), 1)
            fake = netG(torch.randn(len(real), 4))

            netD.zero_grad()
            errD = criterion(netD(real), ones) + criterion(netD(fake.detach()), zeros)
            errD.backward()
            optD.step()

            netG.zero_grad()
            errG = criterion(netD(fake), ones)
            errG.backward()
            optG.step()

            losses.append([errD.item(), errG.item()])
            if iters % 5 == 0:
                with torch.no_grad():
                    samples.append(netG(fixed_noise))
            iters += 1

weights = [v.tolist() for net in (netG, netD) for v in net.state_dict().values()]
result = [weights, [s.tolist() for s in samples], losses, iters]
