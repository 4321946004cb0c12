"""A script written for W&B's agent: it reads `wandb.config` and calls `wandb.log`."""

import wandb
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

with wandb.init(project="digits", config={"epochs": 12, "width": 32}) as run:
    config = run.config
    pixels, digits = load_digits(return_X_y=True)
    train_x, val_x, train_y, val_y = train_test_split(pixels / 16, digits, random_state=0)
    model = MLPClassifier(
        hidden_layer_sizes=(config.width,),
        solver=config.optimizer["name"],
        learning_rate_init=config.optimizer["lr"],
    )
    for epoch in range(config.epochs):
        model.partial_fit(train_x, train_y, classes=range(10))
        run.log({"epoch": epoch, "loss": model.loss_, "val/accuracy": model.score(val_x, val_y)})
