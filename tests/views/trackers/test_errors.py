"""What is said when a tracker cannot be reached."""

import pytest

from sweeper.views.trackers.sender import Destination, _describe_error


@pytest.mark.parametrize(
    "uri",
    [
        "http://me:hunter2@localhost",
        "http://hunter2@localhost",
        *(f"http://localhost?a=1&{key}=hunter2" for key in ("token", "secret", "api_key", "sig")),
    ],
)
def test_an_error_has_no_secret_of_the_uri(uri):
    told = _describe_error(OSError(f"{uri} refused"), Destination("mlflow", uri, None, "demo", "."))
    assert "localhost" in told and "hunter2" not in told
