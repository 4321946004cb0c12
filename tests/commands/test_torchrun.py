import pytest

pytestmark = pytest.mark.slow

SCRIPT = """
    import os, pathlib, sys, time
    import torch, torch.distributed as dist

    case = sys.argv[1]
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    if case == "oom" and dist.get_rank() == 1:
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
    model(torch.ones(1)).sum().backward()
    pathlib.Path("ports", os.environ["MASTER_PORT"]).touch()
    while len(os.listdir("ports")) < 2 or case == "bad":
        if dist.get_rank() == 0 and case == "bad" and len(os.listdir("ports")) > 1:
            print("loss=9")
        time.sleep(0.1)
    total = torch.tensor(dist.get_rank() + 1.0)
    dist.all_reduce(total)
    if dist.get_rank() == 0:
        print(f"loss={total}")
    dist.destroy_process_group()
    """


def test_torchruns_share_a_machine_and_end_whole(project):
    """Two wait for each other, so they do run at once. One is pruned, and one has rank 1 fail."""
    project.write("train.py", SCRIPT)
    (project.path / "ports").mkdir()
    good, bad, oom = project.run(
        command="torchrun --nproc-per-node 2 train.py {case}",
        metric="loss",
        space={"case": ["good", "bad", "oom"]},
        sampler="grid",
        pruner={"name": "threshold", "upper": 5},
        n_jobs=2,
        gpus="none",
    )
    assert (good["values"], bad["outcome"], oom["outcome"]) == ([3], "pruned", "gpu_oom")
    assert "train.py:8" in oom["reason"]
    assert "2.00 GiB" in oom["reason"]
    assert project.processes() == []


@pytest.mark.parametrize(
    "settings",
    [
        {"command": "torchrun --standalone --nproc-per-node 2 train.py"},
        {"command": "python train.py", "ranks_per_trial": 2},
    ],
    ids=["torchrun", "ranks_per_trial"],
)
def test_a_commands_ranks_share_one_trial(project, settings):
    script = """
        import os, sweeper

        trial, rank = sweeper.current_trial(), int(os.environ["RANK"])
        (trial.dir / str(rank)).write_text(str(trial.suggest_float("x", 0, 1)))
        trial.report(rank + 1, 0)
        assert not trial.should_prune()
        """
    project.write("train.py", script)
    (trial,) = project.run(n_trials=1, gpus="none", **settings)
    seen = [(project.path / trial["dir"] / rank).read_text() for rank in "01"]
    assert (trial["values"], seen) == ([1], [str(trial["params"]["x"])] * 2)
