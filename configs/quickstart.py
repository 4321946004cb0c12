"""A small GPT that learns Python's reference manual, a character at a time, in fp16."""

from pydoc_data.topics import topics

import optuna
import torch
from torch import nn
from torch.nn import functional as F

CONTEXT = 16
BATCH_SIZE = 16
HEAD_WIDTH = 16
ALPHABET = 128


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x):
        query, key, value = self.project(x).unflatten(2, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class GPT(nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        self.characters = nn.Embedding(ALPHABET, width)
        self.positions = nn.Parameter(torch.randn(CONTEXT, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, ALPHABET))

    def forward(self, windows):
        """The loss of predicting each character from those before it."""
        logits = self.head(self.blocks(self.characters(windows[:, :-1]) + self.positions))
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def load_windows(device):
    """Pieces of the text for training, and others, spread through it, for validation."""
    text = " ".join(" ".join(dict.fromkeys(topics.values())).split()).encode("ascii", "ignore")
    characters = torch.frombuffer(bytearray(text), dtype=torch.uint8).long().to(device)
    windows = characters.unfold(0, CONTEXT + 1, CONTEXT + 1)
    held_out = torch.arange(len(windows), device=device) % 250 == 0
    return windows[~held_out], windows[held_out]


def objective(trial, epochs=8, steps_per_epoch=25):
    lr, width, layers = (trial.params[name] for name in ("lr", "width", "layers"))

    device = "cuda" if torch.cuda.is_available() else "cpu"
    training, validation = load_windows(device)
    model = GPT(width, layers).to(device)
    kind = getattr(torch.optim, trial.params.get("optimizer", "AdamW"))
    optimizer = kind(model.parameters(), lr=lr)
    scaler = torch.amp.GradScaler(device)
    parts = {"model": model, "optimizer": optimizer, "scaler": scaler}

    first_epoch = 1
    if trial.last_checkpoint:  # This trial was paused or interrupted: go on from where it was.
        saved = torch.load(trial.last_checkpoint / "state.pt", map_location=device)
        first_epoch, loss = saved["epoch"] + 1, saved["loss"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    for epoch in range(first_epoch, epochs + 1):
        batches = torch.Generator().manual_seed(trial.seed + epoch)
        for rows in torch.randint(len(training), (steps_per_epoch, BATCH_SIZE), generator=batches):
            with torch.autocast(device, dtype=torch.float16):
                training_loss = model(training[rows])
            optimizer.zero_grad()
            scaler.scale(training_loss).backward()
            scaler.step(optimizer)
            scaler.update()

        with torch.no_grad(), torch.autocast(device, dtype=torch.float16):
            loss = model(validation).item()
        trial.log({"training_loss": training_loss, "loss_scale": scaler.get_scale()}, step=epoch)
        with trial.checkpoint() as folder:
            state = {name: part.state_dict() for name, part in parts.items()}
            torch.save(state | {"epoch": epoch, "loss": loss}, folder / "state.pt")

        trial.report(loss, epoch)
        if trial.should_prune():  # Under a budget, the trial may go on later from its checkpoint.
            raise optuna.TrialPruned()

    torch.save(model.state_dict(), trial.dir / "model.pt")
    return loss
