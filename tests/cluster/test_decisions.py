import shutil
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweeper import ConfigError
from sweeper.launchers.agent import RequiredFiles, path_on_node
from sweeper.launchers.base import ResourceRequest
from sweeper.launchers.ray_launcher import portable
from sweeper.launchers.ray_slots import SlotShape, slots_to_hold
from sweeper_workers.protocol.job import Endpoint, Job, Reference

counts = st.integers(0, 200)


@pytest.mark.parametrize(
    ("shape", "node", "fits", "cores"),
    [
        (SlotShape(1, 0), {"CPU": 8}, 8, 1),
        (SlotShape(1, 1), {"CPU": 64, "GPU": 8}, 8, 8),
        (SlotShape(1, 1), {"CPU": 64}, 0, 64),
        (SlotShape(1, 0.4), {"CPU": 64, "GPU": 2}, 4, 16),
        (SlotShape(1, 0.1), {"CPU": 64, "GPU": 1.3}, 13, 4),
        (SlotShape(4, 4), {"CPU": 64, "GPU": 7}, 1, 64),
        (SlotShape(2, 2), {"CPU": 2, "GPU": 8}, 1, 2),
    ],
)
def test_a_node_holds_what_both_its_cpus_and_its_gpus_allow(shape, node, fits, cores):
    assert (shape.fits(node), shape.cores(node)) == (fits, cores)


def test_required_gpus_are_asked_for_though_no_node_has_any():
    needs = ResourceRequest("auto", "auto", 1, 1, "auto")
    assert SlotShape.of(needs, [{"CPU": 4}]) == SlotShape(1, 0)
    assert SlotShape.of(replace(needs, requires_gpus=True), [{"CPU": 4}]) == SlotShape(1, 1)


@given(capacity=counts, free=counts, placed=counts, used=counts)
def test_a_sweep_asks_for_what_must_wait_only_while_it_has_nothing(capacity, free, placed, used):
    wanted = slots_to_hold(capacity=capacity, free=free, placed=placed, used=used)
    assert 1 <= wanted <= max(1, min(capacity, placed + free))
    if used == placed < capacity and free:
        assert wanted > placed


def test_only_the_users_variables_travel():
    users = dict.fromkeys(("DATA_PATH", "HF_HOME", "CUDA_LAUNCH_BLOCKING", "OMP_NUM_THREADS"), "1")
    machines = ("PATH", "LD_LIBRARY_PATH", "HIP_VISIBLE_DEVICES", "SLURM_NTASKS", "RAY_AUTH_TOKEN")
    assert portable(users | dict.fromkeys(machines, "1")) == users


def test_a_node_with_another_python_uses_its_own_libraries():
    brought, nodes = ["/shared/code", "/venv/lib/site-packages"], ["/opt/lib/site-packages"]
    assert path_on_node(brought, nodes) == ("/shared/code", "/opt/lib/site-packages")


def test_a_node_must_see_the_same_code_and_working_directory(tmp_path):
    cwd, scratch = tmp_path / "code", tmp_path / "study" / ".run"
    cwd.mkdir()
    scratch.mkdir(parents=True)
    (cwd / "train.py").write_text("new")
    job = Job(
        objective=Reference(module="train", attribute="objective"),
        own_packages=("train",),
        endpoint=Endpoint(address=""),
        cwd=str(cwd),
        scratch=str(cwd),
        sys_path=(str(cwd),),
        argv=(),
    )
    shared = RequiredFiles.set_up(job, str(scratch))
    shared.check()
    for change, told in (
        (lambda: (cwd / "train.py").write_text("old"), "has another .*train.py"),
        ((cwd / "train.py").unlink, "does not have .*train.py"),
        (lambda: shutil.rmtree(cwd), "does not have the working directory"),
    ):
        change()
        with pytest.raises(ConfigError, match=told):
            shared.check()
