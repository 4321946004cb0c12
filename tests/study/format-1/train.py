import time

import optuna


def objective(trial):
    batch = trial.micro_batch(2)
    trial.report(trial.params["lr"], 0)
    trial.log({"accuracy": 0.5}, step=0)
    if trial.number == 1:
        raise optuna.TrialPruned
    if trial.number == 2:
        return 1 / 0
    if trial.number == 3:
        raise RuntimeError(f"CUDA out of memory. Tried to allocate {batch}.00 GiB")
    if trial.number == 4:
        if trial.last_checkpoint:
            return int((trial.last_checkpoint / "epoch").read_text())
        with trial.checkpoint() as folder:
            (folder / "epoch").write_text("7")
        time.sleep(60)
    return trial.params["lr"]
