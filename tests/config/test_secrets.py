import pytest

from sweeper.config.loading import settings_from
from sweeper.config.secrets import hide_password, scrub


@pytest.mark.parametrize("password", ["hunter2", "p@ss/w:rd#1", "123/a&b=c", "a%40b"])
def test_a_password_is_hidden_whatever_it_holds(password):
    url = "postgresql://me@corp:{}@host:5432/db?user=a@b"
    assert hide_password(url.format(password)) == url.format("***")


@pytest.mark.parametrize(
    "url",
    [
        "mysql://host/db?ssl=1&password={}&a=b",
        "https://host:5000?access_token={}",
        "redis://:{}@host",
        "mssql+pyodbc:///?odbc_connect=UID%3Dme%3BPWD%3D{}%3BA%3Db",
    ],
)
def test_a_password_is_hidden_wherever_it_is(url):
    assert hide_password(url.format("hunter2")) == url.format("***")
    assert scrub("refused hunter2", url.format("hunter2")) == "refused ***"


@pytest.mark.parametrize("url", ["sqlite:///a@b.db", "ray://head:10001", "http://h:1/x?u=a@b"])
def test_a_url_with_no_password_is_left_alone(url):
    assert hide_password(url) == scrub(url, url) == url


def test_error_text_loses_the_password_in_any_spelling():
    assert scrub("a%40b or a@b", "mysql://me:a%40b@host") == "*** or ***"


def test_the_plain_form_holds_no_secret():
    url = "https://me:hunter2@host"
    values = {
        "storage": url,
        "env": {"TOKEN": "hunter2"},
        "track": {"name": "mlflow", "uri": url},
        "objective_args": {"data": [url]},
    }
    assert "hunter2" not in str(settings_from(values, in_python=True).to_plain())
