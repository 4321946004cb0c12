"""The server of `sweep ui`, asked as a browser would ask it, and as another site or user could."""

import http.client
import json
import shutil
import socket
from urllib.parse import quote, urlsplit

import psutil
import pytest

from tests.project import wait_until

OBJECTIVE = """
    def objective(trial):
        print("said", trial.number)
        trial.report(1, 0)
        return trial.suggest_float("x", 0, 1)
"""
PROXIED = {"Host": "hub.invalid", "X-Forwarded-Prefix": "/user/ada/proxy/8642"}


class Server:
    def __init__(self, project, *arguments):
        self.process = project.background("-m", "sweeper", "ui", "--no-browser", *arguments)
        wait_until(lambda: "ssh -N" in self.process.output())
        address = urlsplit(self.process.output().splitlines()[0])
        self.port, self.token = address.port, address.query.removeprefix("token=")

    def ask(self, path, body=None, token=None, **headers):
        """The answer, with its `text`. It sends the right token unless another is given."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        headers["X-Sweeper-Token"] = self.token if token is None else token
        connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        answer = connection.getresponse()
        answer.text = answer.read().decode()
        connection.close()
        return answer

    def json(self, path):
        answer = self.ask(path)
        assert answer.status == 200, answer.text
        return json.loads(answer.text)


def test_only_the_holder_of_the_token_gets_anything_and_only_from_the_studies(project):
    project.run(OBJECTIVE, n_trials=2)
    shutil.copytree("sweeps/demo", "elsewhere")
    server = Server(project, "--port", 0)
    port, token = server.port, server.token
    listening = psutil.Process(server.process.pid).net_connections()
    assert [each.laddr for each in listening] == [("127.0.0.1", port)]
    assert f"ssh -N -L {port}:127.0.0.1:{port} " in server.process.output()

    data = ["/api/studies", "/api/study?study=demo", "/api/trial?study=demo&trial=0&log"]
    for path in ["/", "/page.js", *data]:
        assert server.ask(path).status == 200
        assert server.ask(path, Host="localhost:9", Origin="http://localhost:9").status == 200
        assert server.ask(path, **PROXIED, Origin="https://hub.invalid").status == 200
        for headers in (
            {"token": ""},
            {"token": f"{token[:-1]}é"},
            {**PROXIED, "token": ""},
            {**PROXIED, "Origin": "http://example.invalid"},
            {"Origin": "http://example.invalid"},
            {"Origin": f"http://127.0.0.1:{port + 1}"},
            {"Origin": "null"},
            {"Host": f"example.invalid:{port}"},
            {"Host": f"localhost.example.invalid:{port}"},
        ):
            assert server.ask(path, **headers).status == 403, (path, headers)

    # A cookie also reaches other ports of the host, so it opens the empty page and no data.
    cookie = server.ask(f"/?token={token}", token="").headers["Set-Cookie"].split(";")[0]
    assert token not in cookie
    assert server.ask("/", token="", Cookie=cookie).status == 200
    assert server.ask("/?token=old", token="", Cookie=cookie).status == 403
    assert {server.ask(path, token="", Cookie=cookie).status for path in data} == {403}

    command, before = {"kind": "set", "assignments": ["n_trials=9"]}, project.status()
    for path in ("/api/command?study=demo", "/api/preview?study=demo", "/api/stop?study=demo"):
        assert server.ask(path, command, token="", Cookie=cookie).status == 403
        assert server.ask(path, command, Origin="http://example.invalid").status == 403
        assert server.ask(path).status == 405
    assert server.ask("/api/command?study=../elsewhere", command).status == 404
    assert server.ask("/api/command?study=demo", {"kind": "run"}).status == 400
    assert "is now 9" in server.ask("/api/preview?study=demo", command).text
    assert project.status() == before and project.status("elsewhere")["n_trials"] == 2
    assert server.ask("/api/command?study=demo", command).status == 200
    assert project.status()["n_trials"] == 9

    for name in ("../elsewhere", "demo/../../elsewhere", str(project.path / "elsewhere"), "", "\0"):
        assert server.ask(f"/api/study?study={quote(name)}").status == 404
    for path in ("/../train.py", "/%2e%2e/train.py", "/demo/study.json", "/api/../../train.py"):
        assert server.ask(path).status == 404
    assert server.ask("/api/trial?study=demo&trial=../../../train.py&log").status == 404
    assert server.json("/api/trial?study=demo&trial=1&log")["log"]["text"] == "said 1\n"
    log = project.path / "sweeps/demo/trials/0001/output.log"
    log.unlink()
    log.symlink_to(project.path / "train.py")
    shown = server.json("/api/trial?study=demo&trial=1&log")["log"]
    assert "text" not in shown and "leads out of the study's folder" in shown["note"]


@pytest.mark.ci
def test_an_update_holds_what_changed_and_a_new_study_in_the_same_place_comes_whole(project):
    server = Server(project, "--port", 0)
    assert server.json("/api/studies")["studies"] == []
    project.sweep("start", project.config("import not_installed"), status=2)
    assert "trials" not in server.json("/api/study?study=demo")
    project.run(OBJECTIVE, n_trials=2)
    first = server.json("/api/study?study=demo")
    assert first["isWhole"] and [trial["number"] for trial in first["trials"]] == [0, 1]
    idle = server.json(f"/api/study?study=demo&since={first['version']}")
    assert idle.keys() == {"version", "isWhole"} and not idle["isWhole"]

    project.sweep("start", "demo.yaml", "--fresh", "--n-trials", 1)
    fresh = server.json(f"/api/study?study=demo&since={idle['version']}")
    assert fresh["isWhole"] and [trial["number"] for trial in fresh["trials"]] == [0]

    (project.path / "sweeps/demo.old/journal.log").write_text("not JSON\n")
    rows = server.json("/api/studies")["studies"]
    assert [(row["key"], row["state"]) for row in rows] == [
        ("demo", "finished"),
        ("demo.old", "damaged"),
    ]
    answer = server.ask("/api/study?study=demo.old")
    assert answer.status == 400 and "journal.log:1: the journal is damaged" in answer.text


@pytest.mark.slow
def test_a_port_that_is_taken_is_named(project):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = project.sweep("ui", "--no-browser", "--port", port, status=2)
    assert f"cannot listen on port {port}" in done.stderr and not done.stdout
