import os
import random
import time


def objective(trial):
    with open("started", "a") as file:
        print(trial.params["x"], trial.seed, file=file)
    while os.path.exists("hold") and trial.seed and trial.number == 3:
        time.sleep(0.1)
    return trial.params["x"] + random.Random(f"{trial.params} {trial.seed}").gauss(0, 0.01)
