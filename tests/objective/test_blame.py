"""An objective that cannot be sent names the variable at fault."""

import threading

import pytest

from sweeper.errors import ConfigError
from sweeper.objective.packing import pack
from tests.project import needs_torch

CASES = {
    "`LOCK`, which helper (train.py:3) uses, is a lock. Create it inside the objective": """
        LOCK = threading.Lock()
        def helper(): return LOCK
        def objective(trial): return helper()
    """,
    "`results`, which objective (train.py:3) uses, is an open file. Keep its path": """
        results = open(os.devnull)
        def objective(trial): return results
    """,
    "`state['queues'][1]`, which <lambda> (train.py:2) uses, is of type generator": """
        def make(state): return lambda trial: state
        objective = make({"size": 3, "queues": [[], (n for n in "ab")]})
    """,
    "`bar`, which objective (train.py:4) uses, is a progress bar": """
        import tqdm.auto
        bar = tqdm.auto.tqdm(total=3, delay=9)
        def objective(trial): bar.update()
    """,
    "`objective.child.guard` is a lock": """
        class Search:
            def __call__(self, trial): ...
        objective = Search()
        objective.child = types.SimpleNamespace(parent=objective, guard=threading.RLock())
    """,
    "`objective.keywords['guard']` is a lock": """
        objective = functools.partial(lambda trial, guard: 0, guard=threading.Lock())
    """,
    "`guard`, which objective (train.py:2) uses, is a lock": """
        def objective(trial, guard=threading.Lock()): ...
    """,
    "`Net.guard`, which objective (train.py:4) uses, is a lock": """
        class Net:
            guard = threading.Lock()
        def objective(trial): return Net()
    """,
}


@pytest.mark.parametrize("expected", CASES)
def test_the_error_names_the_variable(script, tmp_path, expected):
    namespace = script("        import functools, os, threading, types" + CASES[expected])
    with pytest.raises(ConfigError) as raised:
        pack(namespace["objective"], {}, tmp_path / "objective.pickle")
    assert expected in str(raised.value)
    assert not (tmp_path / "objective.pickle").exists()


def test_an_argument_is_named_by_its_key(tmp_path):
    with pytest.raises(ConfigError, match=r"`objective_args\['guard'\]` is a lock"):
        pack(print, {"size": 1, "guard": threading.Lock()}, tmp_path / "objective.pickle")


@needs_torch
@pytest.mark.ci
def test_a_tensor_on_a_device_is_refused(script, tmp_path):
    namespace = script("""
        import torch
        class OnDevice(torch.Tensor):
            device = torch.device("cuda")
        model = torch.nn.Linear(1, 1)
        model.register_buffer("mean", torch.zeros(1).as_subclass(OnDevice))
        def objective(trial): return model
    """)
    with pytest.raises(ConfigError, match=r"`model.*mean.*is a CUDA tensor. Keep it on the CPU"):
        pack(namespace["objective"], {}, tmp_path / "objective.pickle")
