"""Real DDP over gloo, on ranks that Sweeper starts and on ranks that the objective spawns."""

import json

import pytest

pytestmark = pytest.mark.slow

# Trial 0 completes, trial 1 is pruned at its second step, and trial 2 fails on rank 1.
TRAINING = """
    import json, os, socket
    import optuna, torch
    import torch.distributed as dist

    def train(rank, trial):
        dist.init_process_group("gloo", rank=rank, world_size=2)
        lr = trial.suggest_float("lr", 0.01, 0.1)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        answers = []
        for step in range(3):
            if trial.number == 2 and rank == 1:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
            model(torch.ones(2)).sum().backward()
            trial.report(100 * rank + 10 * trial.number * step, step)
            answers.append(trial.should_prune())
            (trial.dir / f"{rank}.json").write_text(json.dumps([lr, answers]))
            dist.barrier()
            if answers[-1]:
                raise optuna.TrialPruned()
        dist.destroy_process_group()
        return rank

    def on_every_rank(trial):
        return train(int(os.environ["RANK"]), trial)

    def spawning(trial):
        os.environ["MASTER_ADDR"] = "127.0.0.1"
        with socket.create_server(("127.0.0.1", 0)) as free:
            os.environ["MASTER_PORT"] = str(free.getsockname()[1])
        torch.multiprocessing.spawn(train, args=(trial,), nprocs=2)
        return 0
"""


@pytest.mark.parametrize(
    "settings",
    [
        {"objective": "train.py:on_every_rank", "ranks_per_trial": 2, "start_method": "fork"},
        {"objective": "train.py:on_every_rank", "ranks_per_trial": 2, "start_method": "spawn"},
        {"objective": "train.py:spawning"},
    ],
    ids=["fork", "spawn", "spawned_by_the_objective"],
)
def test_all_ranks_share_one_trial(project, settings):
    pruner = {"name": "threshold", "upper": 5}
    trials = project.run(TRAINING, n_trials=3, pruner=pruner, gpus="none", **settings)
    complete, pruned, failed = trials

    assert (complete["outcome"], complete["values"]) == ("complete", [0])
    assert (pruned["outcome"], pruned["last_step"]) == ("pruned", 1)
    for trial, answers in ((complete, [False] * 3), (pruned, [False, True])):
        for rank in (0, 1):
            seen = json.loads((project.path / trial["dir"] / f"{rank}.json").read_text())
            assert seen == [trial["params"]["lr"], answers]
    assert failed["outcome"] == "gpu_oom"
    assert "train.py:12" in failed["reason"]
