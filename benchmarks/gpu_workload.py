"""A GPT-2-shaped model in training on a GPU, for bench_gpu.py."""

import torch
from torch import nn
from torch.nn import functional

VOCABULARY, CONTEXT = 50_304, 1024
SIZES = {"gpt2": (12, 768, 16), "10x": (23, 2048, 8)}  # layers, width, batch


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        heads = self.qkv(self.norms[0](x)).view(*x.shape[:2], 3, -1, 64).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


class Gpt(nn.Module):
    def __init__(self, layers, width):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, width), nn.Embedding(CONTEXT, width)
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.body = nn.Sequential(*(Block(width) for _ in range(layers)), nn.LayerNorm(width))

    def forward(self, tokens):
        return self.body(self.tokens(tokens) + self.places.weight) @ self.tokens.weight.T


class Training:
    """float32 weights, bfloat16 autocast, fused Adam, random tokens."""

    def __init__(self, size):
        layers, width, self._batch = SIZES[size]
        with torch.device("cuda"):
            self.model = Gpt(layers, width)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 1e-5, fused=True)
        self.state = {"model": self.model, "optimizer": self.optimizer}
        self.parameters = sum(each.numel() for each in self.model.parameters())

    def step(self, before_update=lambda: None):
        tokens = torch.randint(VOCABULARY, (self._batch, CONTEXT + 1), device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            loss = functional.cross_entropy(self.model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        before_update()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def state_dict(self):
        return {name: each.state_dict() for name, each in self.state.items()}
