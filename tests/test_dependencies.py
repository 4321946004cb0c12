"""Sweeper at both ends of what pyproject.toml allows, each in an environment of its own."""

import os
import shutil
import subprocess

import pytest
import tomlkit

from tests.project import REPOSITORY

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(3600),
    pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba"),
]

PROJECT = tomlkit.loads((REPOSITORY / "pyproject.toml").read_text()).unwrap()["project"]
EXTRAS = PROJECT["optional-dependencies"]
# PyPI's torch for Linux brings gigabytes of CUDA, so torch comes from conda-forge or not at all.
(TORCH,) = (each for each in PROJECT["dependencies"] if each.startswith("torch"))
OTHERS = [each for each in PROJECT["dependencies"] if each != TORCH]
FOR_TESTS = ["hypothesis", "pyte", "pytest", "pytest-timeout"]

# Between them, these use every dependency.
TESTS = [
    "tests/cli/test_commands.py",
    "tests/commands/test_config_file.py",
    "tests/config",
    "tests/integrations/test_hydra.py",
    "tests/launchers",
    "tests/objective",
    "tests/resources/test_gpus.py",
    "tests/search",
    "tests/study/test_sampling.py",
    "tests/ui/test_server.py",
    "tests/views",
    "tests/workers",
    # What a seed draws depends on the versions of NumPy and SciPy.
    "--deselect=tests/study/test_sampling.py::test_a_seeded_sweep_draws_what_the_first_release_drew",
]


class Environment:
    """Packages from conda-forge and from PyPI, with a copy of the checkout installed."""

    def __init__(self, folder, from_conda, from_pypi):
        self._copy, prefix = folder / "copy", folder / "environment"
        self._variables = os.environ | {"PATH": f"{prefix}/bin:{os.environ['PATH']}"}
        self._variables.pop("PYTHONPATH", None)
        left_out = shutil.ignore_patterns(".git", ".venv", ".*_cache", "*.egg-info", "sweeps")
        shutil.copytree(REPOSITORY, self._copy, ignore=left_out, symlinks=True)
        create = ["micromamba", "create", "-qy", "--override-channels", "--channel=conda-forge"]
        self.run(*create, "--prefix", prefix, "uv", *from_conda)
        install = ["uv", "pip", "install", "--quiet", "--python", prefix / "bin/python"]
        self.run(*install, *from_pypi, *FOR_TESTS)
        self.run(*install, "--no-deps", "--editable", ".")

    def run(self, *command, statuses=(0,)):
        assert subprocess.call(command, cwd=self._copy, env=self._variables) in statuses


def lowest(requirement):
    return requirement.replace(">=", "==", 1)


def test_the_lowest_declared_versions_work(tmp_path):
    from_conda = ["python" + PROJECT["requires-python"].replace(">=", "=")]
    from_conda.append(lowest(TORCH).replace("torch", "pytorch-cpu"))
    optional = [each for name, extra in EXTRAS.items() if name != "dev" for each in extra]
    environment = Environment(tmp_path, from_conda, map(lowest, [*OTHERS, *optional]))
    environment.run("pytest", "-q", "-m", "not slow", *TESTS)
    environment.run("pytest", "-q", "tests/views/trackers", "-k", "tensorboard or metrics_stream")
    environment.run("sweep", "doctor")
    on_ray = [".ci/loopback", "pytest", "-q", "tests/cluster/test_trials.py", "-k", "a_command"]
    environment.run(*on_ray, statuses=(0, 77))


def test_the_newest_python_works(tmp_path):
    environment = Environment(tmp_path, ["python"], [*OTHERS, *EXTRAS["hydra"], *EXTRAS["pandas"]])
    environment.run("pytest", "-q", "-m", "not slow", *TESTS)
    environment.run("sweep", "doctor")
