"""Every kind of objective, from every kind of caller."""

import json

import pytest

EVERYTHING = """
    import dataclasses, enum, functools, inspect, multiprocessing, os, pickle
    import logging, random, sys, threading
    from os import environ
    from random import random as draw

    import numpy as np
    import optuna
    from sweeper import Sweeper

    LOCK = threading.Lock()
    WIDTH = 3

    class Unrelated:
        def guard(self):
            return LOCK

    class OnlyInAFile:
        pass

    class Size(enum.Enum):
        SMALL = 1

    @dataclasses.dataclass
    class Outer:
        class Inner:
            pass

        size: Size = Size.SMALL

        @functools.cached_property
        def inner(self):
            return Outer.Inner()

    @functools.cache
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    def scaled(x):
        return x * factor

    def objective(trial):
        class Local:
            width = WIDTH

        assert Local.width == 3 and fibonacci(10) == 55
        assert type(pickle.loads(pickle.dumps(Outer().inner))) is Outer.Inner
        assert type(pickle.loads(saved)).__name__ == "OnlyInAFile"
        assert "def scaled" in inspect.getsource(scaled)
        assert os.path.basename(__file__) == "train.py" and sys.argv[1:] == ["--flag"]
        assert environ is os.environ and environ["SET_BY_THE_SCRIPT"] == "1"
        assert logging.getLogger().level == logging.INFO
        assert draw() == random.Random(trial.seed).random()
        assert table[0] == 0 and isinstance(mapped, np.memmap) and mapped.filename
        table[0] = 1
        assert len(study.trials) == trial.number + 1
        method = ("fork", "spawn")[trial.number]
        with multiprocessing.get_context(method).Pool(1) as pool:
            return sum(pool.map(scaled, [1, 2]))

    if __name__ == "__main__":
        print("the script runs")
        os.environ["SET_BY_THE_SCRIPT"] = "1"
        logging.basicConfig(level=logging.INFO)
        factor, table, saved = 10, np.zeros(1000), pickle.dumps(OnlyInAFile())
        mapped = np.memmap("mapped", mode="w+", shape=(4,))
        study = optuna.create_study()
        sweeper = Sweeper(objective, study=study, name="demo", start_method=START_METHOD)
        assert sweeper.run(2) is study
        assert [trial.value for trial in study.trials] == [30, 30]
"""


@pytest.mark.slow
def test_a_script_keeps_all_that_it_defines(project, start_method):
    project.write("train.py", EVERYTHING.replace("START_METHOD", repr(start_method)))
    project.python("train.py", "--flag")
    assert "the script runs" not in project.log(1)


def test_every_kind_of_callable_runs_from_a_script_without_a_guard(project):
    project.write(
        "lab.py",
        """
        def setup(value):
            global setting
            setting = value

        def objective(trial):
            global calls
            calls = 1
            return setting

        def wrapped():
            return lambda trial: objective(trial)
        """,
    )
    project.write(
        "train.py",
        """
        import concurrent.futures, functools
        import lab
        from sweeper import Sweeper

        def wide(): return 1
        def make(value): return lambda trial: value + globals()["wi" + "de"]()

        class Search:
            def __call__(self, trial, extra):
                return self.value + extra + lab.__name__.count("lab")

        def sweep(objective, carried):
            return Sweeper(objective, n_trials=1, carry_globals=carried).run().best_value

        search = Search()
        search.value = 10
        lab.setup(7)
        with concurrent.futures.ThreadPoolExecutor() as threads:
            objectives = [make(1), functools.partial(search, extra=2), lab.wrapped()]
            print(*threads.map(sweep, objectives, [[], [], ["calls"]]), lab.calls)
        """,
    )
    assert project.python("train.py").stdout.splitlines()[-1] == "2.0 13.0 7.0 1"


@pytest.mark.ci
def test_modules_that_a_trial_could_not_import_are_sent_whole(project):
    project.write("elsewhere/plugin.py", "OFFSET = 5\nclass Model: ...")
    project.write("lab/__init__.py", "")
    project.write(
        "lab/train.py",
        """
        import importlib.util, pickle, sys
        from sweeper import Sweeper

        spec = importlib.util.spec_from_file_location("plugin", "elsewhere/plugin.py")
        plugin = sys.modules["plugin"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(plugin)

        class Net: ...

        def objective(trial):
            pickle.loads(pickle.dumps([Net(), plugin.Model()]))
            return plugin.OFFSET

        assert Sweeper(objective, n_trials=1).run().best_value == 5
        """,
    )
    project.python("-c", "import lab.train")


@pytest.mark.ci
def test_a_script_is_warned_of_its_globals_and_its_errors_name_their_line(project):
    project.write(
        "train.py",
        """
        from sweeper import Sweeper

        def objective(trial):
            global best
            best = 1 / trial.number
            if trial.number == 2:
                Sweeper(objective).run()
            return best

        Sweeper(objective, name="demo", n_trials=3).run()
        """,
    )
    assert 'carry_globals=["best"]' in project.python("train.py").stderr
    divided, _, nested = project.trials()
    assert "train.py:5" in divided["reason"]
    assert "best = 1 / trial.number" in project.log(0)
    assert "ConfigError" in nested["reason"] and "ranks_per_trial" in nested["reason"]


@pytest.mark.slow
def test_torch_objects_and_switches_of_a_script_reach_the_trial(project, start_method):
    project.write(
        "train.py",
        f"""
        import torch
        from torch.utils.data import DataLoader, Dataset
        from sweeper import Sweeper

        class Rows(Dataset):
            def __len__(self): return 2
            def __getitem__(self, index): return data[index]

        class Net(torch.nn.Linear):
            @torch.no_grad()
            def size(self): return self.weight.numel()

        def objective(trial):
            assert torch.get_default_dtype() == torch.float64
            assert torch.get_float32_matmul_precision() == "high"
            assert torch.backends.cudnn.benchmark and not torch.backends.cudnn.allow_tf32
            assert torch.are_deterministic_algorithms_enabled()
            assert torch.initial_seed() == trial.seed
            torch.save(Net(2, 2), trial.dir / "model.pt")
            assert torch.load(trial.dir / "model.pt", weights_only=False).size() == 4
            method = ("fork", "spawn")[trial.number]
            total = sum(DataLoader(Rows(), num_workers=1, multiprocessing_context=method))
            tail[0] = -1
            assert data[1] == -1
            trial.set_user_attr("model", str(trial.dir / "model.pt"))
            return total

        torch.set_default_dtype(torch.float64)
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
        torch.use_deterministic_algorithms(True)
        data = torch.arange(500_000.0)
        tail = data[1:]
        study = Sweeper(objective, n_trials=2, start_method={start_method!r}).run()
        assert [trial.value for trial in study.trials] == [1, 1]
        assert type(torch.load(study.best_trial.user_attrs["model"], weights_only=False)) is Net
        """,
    )
    project.python("train.py")


@pytest.mark.slow
def test_a_notebook_sweeps_what_its_cells_define(project, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    for variable in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(variable, str(project.path.parent / variable))
    cells = [
        "import multiprocessing, pickle\nfrom sweeper import Sweeper\nfactor = 10",
        "class Net: ...\ndef scaled(x): return x * factor",
        "def objective(trial):\n"
        "    pickle.dumps(globals()['Net']())\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "        return pool.apply(scaled, [1]) / trial.number",
        "Sweeper(objective, name='demo', n_trials=2).run().best_value",
        "factor = 20\nSweeper(objective, n_trials=2).run().best_value",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbclient.NotebookClient(notebook, startup_timeout=200).execute()
    results = [cell.outputs[-1]["data"]["text/plain"] for cell in notebook.cells[-2:]]
    assert list(map(json.loads, results)) == [10, 20]
    assert "return pool.apply(scaled, [1]) / trial.number" in project.log(0)
