"""An ordinary training script, which knows nothing of Sweeper: a classifier of 8×8 digits."""

import argparse
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--width", type=int, default=64)
parser.add_argument("--batch-size", type=int, default=32)
parser.add_argument("--accumulate", type=int, default=1, help="batches for each optimizer step")
parser.add_argument("--epochs", type=int, default=8)
parser.add_argument("--out", type=Path, default=Path())
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
pixels, digits = (torch.tensor(array, device=device) for array in load_digits(return_X_y=True))
pixels = pixels.float() / 16
held_out = 300

model = torch.nn.Sequential(
    torch.nn.Linear(64, args.width), torch.nn.ReLU(), torch.nn.Linear(args.width, 10)
).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

for epoch in range(1, args.epochs + 1):
    order = held_out + torch.randperm(len(digits) - held_out)
    for index, batch in enumerate(order.split(args.batch_size), 1):
        (cross_entropy(model(pixels[batch]), digits[batch]) / args.accumulate).backward()
        if index % args.accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        loss = cross_entropy(model(pixels[:held_out]), digits[:held_out])
    print(f"epoch {epoch}: val_loss={loss:.4f}")

torch.save(model.state_dict(), args.out / "model.pt")
