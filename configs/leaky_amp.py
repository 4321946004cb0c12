"""Mixed-precision training that leaks as apex did: a global keeps every model and optimizer."""

import psutil
import torch
from torch import nn
from torch.nn import functional as F

CLASSES = 8
AMP_STATE = []


def initialize(model, optimizer):
    """Stands in for `apex.amp.initialize`. No `del` in the objective undoes it."""
    AMP_STATE.append((model, optimizer))
    return model, optimizer


def megabytes_in_use(device):
    if device == "cuda":
        return torch.cuda.memory_allocated() // 10**6
    return psutil.Process().memory_info().rss // 10**6


def objective(trial, vocabulary=100_000, steps=10):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    trial.set_user_attr("megabytes_at_start", megabytes_in_use(device))
    lr = trial.suggest_float("lr", 1e-4, 1e-1, log=True)

    model = nn.Sequential(nn.Embedding(vocabulary, 128), nn.Linear(128, CLASSES)).to(device)
    model, optimizer = initialize(model, torch.optim.Adam(model.parameters(), lr=lr))
    scaler = torch.amp.GradScaler(device)
    words = torch.arange(256, device=device)
    for _ in range(steps):
        with torch.autocast(device, dtype=torch.float16):
            loss = F.cross_entropy(model(words), words % CLASSES)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    del model, optimizer
    torch.cuda.empty_cache()
    return loss.item()
