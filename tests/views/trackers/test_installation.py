import sys

import pytest

from sweeper.config.setting_readers import Tracker
from sweeper.errors import ConfigError
from sweeper.views.trackers import tracker_views


def test_a_missing_library_is_named_before_anything_runs(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(ConfigError, match="pip install mlflow"):
        tracker_views([Tracker(name="mlflow")], print, {})
