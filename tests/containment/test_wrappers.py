"""Real launchers, pools and loaders, since only they show how errors really arrive."""

import sys

import pytest

FAIL = """
    import ctypes, os, optuna

    def fail(how):
        if how == 0:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        if how == 1:
            raise KeyError("typo")
        if how == 2:
            ctypes.string_at(0)
        raise optuna.TrialPruned
"""


def assert_seen_through(trials):
    assert [trial["outcome"] for trial in trials] == ["gpu_oom", "error", "crash", "pruned"]
    assert trials[0]["reason"].startswith("tried to allocate 2.00 GiB, at fail.py:5")
    assert trials[1]["reason"].startswith("KeyError: 'typo', at fail.py:7")
    assert "SIGSEGV" in trials[2]["reason"]


def sweep(project, source=None, **settings):
    project.write("fail.py", FAIL)
    return project.run(source, n_trials=4, n_jobs=2, status=1, **settings)


def test_a_commands_error_is_read_from_its_output(project):
    project.write("main.py", "import sys, fail\nfail.fail(int(sys.argv[1]))")
    command = [sys.executable, "main.py", "{trial_number}"]
    trials = sweep(project, command=command, metric="loss")
    assert_seen_through(trials)
    assert "fail.py:9" in trials[2]["reason"]


def test_a_process_pools_error_is_the_workers(project):
    source = """
        from concurrent.futures import ProcessPoolExecutor
        from fail import fail

        def objective(trial):
            with ProcessPoolExecutor(1) as pool:
                return pool.submit(fail, trial.number).result()
    """
    assert_seen_through(sweep(project, source))


@pytest.mark.slow
def test_a_data_loaders_error_is_the_workers(project):
    source = """
        from torch.utils.data import DataLoader
        from fail import fail

        def objective(trial):
            return list(DataLoader([0], num_workers=1, collate_fn=lambda _: fail(trial.number)))
    """
    assert_seen_through(sweep(project, source))


COLLECTIVE = """
    import os, sys, time, torch.distributed as dist, torch.multiprocessing
    from fail import fail

    def train(rank, how, /, **group):
        dist.init_process_group("gloo", **group)
        if rank == 1:
            fail(how)
        dist.barrier()

    def spawned(rank, how, path):
        try:
            train(rank, how, init_method=f"file://{path}", rank=rank, world_size=2)
        finally:
            time.sleep(0 if rank else 3600)  # If both have ended, torch passes on either's error.

    def spawn(trial):
        arguments = (trial.number, trial.dir / "group")
        torch.multiprocessing.start_processes(spawned, arguments, 2, start_method="fork")

    def rank(trial):
        train(int(os.environ["RANK"]), trial.number)

    if __name__ == "__main__":
        train(int(os.environ["RANK"]), int(sys.argv[1]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "launch",
    [
        {"objective": "ranks.py:spawn"},
        {"objective": "ranks.py:rank", "ranks_per_trial": 2},
        {"command": "torchrun --nproc-per-node 2 ranks.py {trial_number}", "metric": "loss"},
    ],
    ids=["spawn", "ranks", "torchrun"],
)
def test_the_rank_that_failed_is_blamed_and_not_its_peers(project, launch):
    project.write("ranks.py", COLLECTIVE)
    trials = sweep(project, env={"GLOO_SOCKET_IFNAME": "lo"}, **launch)
    assert_seen_through(trials)
    assert "fail.py:9" in trials[2]["reason"]
