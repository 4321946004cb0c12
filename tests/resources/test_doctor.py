"""`sweep doctor`, over the stand-in for NVML."""

import json

import pytest

from tests.project import needs_torch

pytestmark = [pytest.mark.slow, needs_torch]


def test_the_doctor_names_a_gpu_that_torch_cannot_use_and_tries_the_rest_on_the_cpu(
    project, machine, monkeypatch
):
    # Where torch has CUDA, the mask names no real GPU, so the step fails there too.
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    machine({"uuid": "GPU-lost", "state": "lost"}, {"uuid": "GPU-busy", "pid": 1}, "GPU-idle")
    found = json.loads(project.sweep("doctor", "--json", status=1).stdout)
    checks = {check["name"]: check for check in found["checks"]}
    del checks["shared memory"]
    assert {name: check["status"] for name, check in checks.items()} == {
        "GPUs": "warning",
        "GPU-busy": "skipped",
        "a pause keeps a GPU trial": "warning",
        "an fp16 step on GPU-idle": "failed",
        "a device-side assert, and all else on a GPU": "skipped",
        "start method": "ok",
        "an fp16 step on the CPU": "ok",
        "a leak is gone in the next trial": "ok",
        "running out of memory is named": "ok",
        "a healthy trial after a segfault": "ok",
        "the cost of a fresh process": "ok",
    }
    assert "install" in checks["an fp16 step on GPU-idle"]["fix"]
    assert "holds torch" in checks["start method"]["detail"]
    assert [gpu["busy"] for gpu in found["machine"]["gpus"]] == [True, False]
    assert not found["ok"] and not list(project.path.iterdir())
