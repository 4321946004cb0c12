"""Denoises sequences with attention, whose memory grows with the square of their length."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 8


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x):
        query, key, value = self.project(x).chunk(3, dim=-1)
        return x + (query @ key.mT).softmax(dim=-1) @ value


def objective(trial):
    batch_size, length = trial.params["batch_size"], trial.params["length"]
    checkpointing = trial.fallback("checkpointing", [False, True])
    micro_batch = trial.micro_batch(batch_size)

    layers = nn.Sequential(Attention(), Attention(), Attention())
    optimizer = torch.optim.Adam(layers.parameters(), lr=trial.params["lr"])
    for step in range(3):
        signal = torch.randn(batch_size, 1, WIDTH).expand(-1, length, -1)
        noisy = signal + torch.randn(batch_size, length, WIDTH)
        loss = 0.0
        for x, target in zip(noisy.split(micro_batch), signal.split(micro_batch), strict=True):
            for layer in layers:
                x = checkpoint(layer, x, use_reentrant=False) if checkpointing else layer(x)
            # Weighted so that the gradients add up to those of the whole batch.
            part = nn.functional.mse_loss(x, target) * micro_batch / batch_size
            part.backward()
            loss += part.item()
        optimizer.step()
        optimizer.zero_grad()
        trial.report(loss, step)
    return loss
