"""What only a real NVIDIA GPU can show. Run with `pytest -m gpu`."""

import json
import os
import re

import pytest

from sweeper.cli.doctor import check_pausing
from sweeper.resources.gpus import find_gpus

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not find_gpus("auto", os.environ), reason="there is no NVIDIA GPU"),
]

CUDA = """
    import torch

    def take(share):
        total = torch.cuda.get_device_properties(0).total_memory
        return torch.zeros(int(share * total), dtype=torch.uint8, device="cuda")
"""


@pytest.fixture(autouse=True)
def cuda(project):
    project.write("card.py", CUDA)


def outcomes(trials):
    return [trial["outcome"] for trial in trials]


def test_what_one_trial_leaks_is_gone_for_the_next(project, start_method):
    source = """
        import torch
        from card import take

        def objective(trial):
            torch.leaked = [*getattr(torch, "leaked", []), take(0.4)]
            return len(torch.leaked)
    """
    trials = project.run(source, n_trials=5, start_method=start_method)
    assert [trial["values"] for trial in trials] == [[1]] * 5


def test_a_real_out_of_memory_is_recovered_from_or_named(project):
    source = """
        from card import take

        def objective(trial):
            micro_batch = trial.micro_batch(4)
            take(trial.params["share"] * micro_batch)
            return micro_batch
    """
    trials = project.run(
        source, n_trials=2, space={"share": [0.6, 1.5]}, enqueue=[{"share": 0.6}, {"share": 1.5}]
    )
    assert outcomes(trials) == ["complete", "gpu_oom"]
    assert (trials[0]["values"], trials[0]["attempts"]) == ([1], 3)


def test_a_healthy_trial_follows_a_device_side_assert(project, start_method):
    source = """
        import torch

        def objective(trial):
            index = torch.tensor([0 if trial.number else 99], device="cuda")
            return torch.ones(4, device="cuda")[index].item()
    """
    trials = project.run(source, n_trials=2, start_method=start_method)
    assert outcomes(trials) == ["device_fault", "complete"]
    assert "device-side assert" in trials[0]["reason"]


def test_trials_use_cuda_though_the_script_and_a_preloaded_module_did(project):
    project.write("eager.py", "import torch\nassert torch.cuda.is_available()")
    project.write(
        "script.py",
        """
        import sweeper, torch

        def objective(trial):
            return torch.ones(3, device="cuda").sum().item()

        torch.ones(1, device="cuda")
        sweeper.Sweeper(objective, name="forked", n_trials=2, start_method="fork").run()
        sweeper.Sweeper(objective, name="eager", n_trials=2, preload=["eager"]).run()
        """,
    )
    project.python("script.py")
    trials = project.trials("sweeps/forked") + project.trials("sweeps/eager")
    assert [trial["values"] for trial in trials] == [[3]] * 4


def test_the_coordinator_leaves_cuda_alone(project):
    project.write(
        "script.py",
        """
        import sweeper
        from sweeper_workers.system.processes import cuda_is_initialised

        def objective(trial):
            import torch
            return torch.ones(1, device="cuda").item()

        sweeper.Sweeper(objective, n_trials=1).run()
        assert not cuda_is_initialised()
        """,
    )
    project.python("script.py")


def test_a_fraction_is_all_that_a_trial_can_take(project, start_method):
    source = """
        from card import take

        def objective(trial):
            take(0.55 if trial.number else 0.25)
            return 0
    """
    trials = project.run(source, n_trials=2, gpus_per_trial=0.5, start_method=start_method)
    assert outcomes(trials) == ["complete", "gpu_oom"]


def test_gpu_memory_is_measured_and_a_leak_in_it_is_told(project):
    source = """
        import torch

        def objective(trial):
            leaked = []
            for step in range(10):
                leaked.append(torch.zeros(20 * 2**20, dtype=torch.uint8, device="cuda"))
                trial.report(0, step)
            return 0
    """
    project.run(source, n_trials=1)
    assert "trial 0 gains 21 MB a step in GPU memory" in project.last.stderr
    assert re.search(r"would hold \d+ trials", project.last.stdout + project.last.stderr)
    lines = (project.path / "sweeps/demo/trials/0000/metrics.jsonl").read_text().splitlines()
    assert json.loads(lines[-1])["gpu_memory"] >= 200 * 2**20


def test_small_trials_come_to_share_a_gpu_and_a_large_one_still_gets_all_of_it(project):
    source = """
        import time
        from card import take

        def objective(trial):
            held = take(0.85 if trial.number == 3 else 0.1)
            for step in range(50):
                time.sleep(0.1)
                trial.report(held[0].item(), step)
            return 0
    """
    first = find_gpus("auto", os.environ)[0].id
    trials = project.run(source, n_trials=6, gpus=[first], gpus_per_trial="auto")
    assert outcomes(trials) == ["complete"] * 6
    assert trials[3]["attempts"] == 2
    assert "trying 2 trials a GPU" in project.last.stdout + project.last.stderr


def test_the_driver_passes_the_probe_for_pauses():
    check = check_pausing(find_gpus("auto", os.environ)[0].id)
    assert check.status == "ok", check.detail


@pytest.mark.parametrize("workers", [0, 2])
def test_a_pause_frees_the_gpu_and_changes_no_value(project, workers):
    source = """
        import optuna, torch

        def objective(trial, workers):
            # A frozen trial must have given up what it held.
            free, total = torch.cuda.mem_get_info()
            assert total - free < 3 * 2**30
            held = torch.ones(3 * 2**30, dtype=torch.uint8, device="cuda")
            torch.manual_seed(0)
            model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(8, 1)).cuda()
            optimizer = torch.optim.Adam(model.parameters())
            rows = torch.utils.data.DataLoader(
                torch.randn(64, 8), 8, num_workers=workers, persistent_workers=bool(workers)
            )
            for step in range(1, 9):
                for batch in rows:
                    optimizer.zero_grad()
                    (loss := model(batch.cuda()).square().mean()).backward()
                    optimizer.step()
                with open("steps", "a") as file:
                    print(trial.number, step, file=file)
                trial.report(trial.params["x"] + 1 / step, step)
                if trial.should_prune():
                    raise optuna.TrialPruned
            return loss.item() * held[-1].item()
    """
    trials = project.run(
        source,
        objective_args={"workers": workers},
        gpus=[find_gpus("auto", os.environ)[0].id],
        space={"x": {"low": 0.0, "high": 1.0}},
        enqueue=[{"x": 0.3}, {"x": 0.4}, {"x": 0.9}],
        defaults={"x": 0.99},
        n_trials=4,
        budget="4x",
        max_step=8,
    )
    # The defaults run straight through, and give the value that paused trials must also give.
    assert set(outcomes(trials)) <= {"complete", "pruned", "paused"}
    complete = [trial for trial in trials if trial["outcome"] == "complete"]
    assert all(trial["values"] == trials[0]["values"] for trial in complete)
    steps = (project.path / "steps").read_text().splitlines()
    assert len(steps) == len(set(steps))
    assert any(f"trial {trial['number']} paused" in project.last.stderr for trial in complete)


def test_the_doctor_finds_every_promise_kept(project):
    checks = json.loads(project.sweep("doctor", "--json").stdout)["checks"]
    passed = {check["name"] for check in checks if check["status"] == "ok"}
    assert {"start method", "a healthy trial after a device-side assert"} <= passed
    assert "the cost of a fresh process with its CUDA context" in passed
