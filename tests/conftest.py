import shutil
import tempfile

import optuna
import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from tests.project import MARKER, Project
from tests.scheduler.in_memory import sweeps as sweeps

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")
# Hypothesis also draws the constants of whichever of our modules are imported, so the examples
# would depend on the tests that ran before.
providers.is_local_module_file = lambda _: False
optuna.logging.set_verbosity(optuna.logging.WARNING)


@pytest.fixture(params=["fork", pytest.param("spawn", marks=pytest.mark.ci)])
def start_method(request):
    return request.param


@pytest.fixture
def project(tmp_path, monkeypatch, request):
    """An empty working directory. The test fails if it leaves a process behind."""
    path = tmp_path / "project"
    path.mkdir()
    monkeypatch.chdir(path)
    monkeypatch.setenv(MARKER, str(path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    # A socket's path must be short, and pytest's folders are not.
    with tempfile.TemporaryDirectory(prefix="t", ignore_cleanup_errors=True) as temporary:
        monkeypatch.setenv("TMPDIR", temporary)
        monkeypatch.setattr(tempfile, "tempdir", None)
        with Project(path, temporary) as project:
            yield project


@pytest.fixture(scope="module")
def browser():
    """Playwright keeps an event loop running, which other modules' tests must not find."""
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or pytest.skip("needs Chromium")
    no_network = "--host-resolver-rules=MAP * ~NOTFOUND,EXCLUDE 127.0.0.1"
    with playwright.sync_playwright() as driver:
        # Parallel coordinates need WebGL, which without a GPU only SwiftShader gives.
        arguments = ["--enable-unsafe-swiftshader", no_network]
        yield driver.chromium.launch(executable_path=chromium, args=arguments)
