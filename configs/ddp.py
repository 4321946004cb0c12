"""Classifies scikit-learn's handwritten digits with DDP. Every rank runs this objective."""

import os

import optuna
import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

HELD_OUT = 360


def objective(trial, epochs=8):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    try:
        return train(trial, device, epochs)
    finally:
        dist.destroy_process_group()


def train(trial, device, epochs):
    images, labels = (torch.tensor(array, device=device) for array in load_digits(return_X_y=True))
    images = images.float() / 16
    training = TensorDataset(images[HELD_OUT:], labels[HELD_OUT:])
    sampler = DistributedSampler(training)

    width = trial.params["width"]  # The same on every rank.
    network = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10)).to(device)
    model = DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=trial.params["lr"], momentum=0.9)

    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for inputs, targets in DataLoader(training, batch_size=32, sampler=sampler):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), targets).backward()
            optimizer.step()

        with torch.no_grad():
            right = network(images[:HELD_OUT]).argmax(dim=1) == labels[:HELD_OUT]
        accuracy = right.float().mean().item()
        trial.report(accuracy, epoch)  # Only rank 0's report counts.
        if trial.should_prune():  # Every rank gets rank 0's answer.
            raise optuna.TrialPruned()

    if dist.get_rank() == 0:
        torch.save(network.state_dict(), trial.dir / "model.pt")
    return accuracy
