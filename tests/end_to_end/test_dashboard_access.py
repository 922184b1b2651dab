"""Who may see and do what in the dashboard. tests/system/test_dashboard.py has the browser."""

import dataclasses
import socket

import pytest

from dashboard import Visitor, serving
from harness import wait_for
from muster_coordinator.auth import certificate
from muster_proto.rpc.tokens import Token

MARKUP = '<img src=x>{{7*7}}" style="x'


def test_one_persons_dashboard_needs_its_secret_its_name_and_its_own_forms(muster):
    script = 'echo "$0"; until [ -e go ]; do sleep 0.05; done'
    run = muster.start_run("--gpus", 0, "--name", MARKUP, "--exec", "sh", "-c", script, MARKUP)
    wait_for(lambda: MARKUP in muster("logs").out, "the job's output")
    with serving(muster) as url:
        owner, stranger = Visitor(url), Visitor(url)
        for path in ("/", "/?token=wrong", "/jobs/r1", "/jobs/r1/output.txt", "/nothing"):
            answer = stranger.ask(path)
            assert answer.status == 401 and "img src=x" not in answer.text and not stranger.cookie
        entered = owner.enter()
        assert entered.status == 200 and "httponly" in entered.getheader("Set-Cookie").lower()
        policy = entered.getheader("Content-Security-Policy")
        assert "default-src 'none'" in policy and "unsafe" not in policy
        for page in ("", "/logs", "/waits", "/cancel", "/stacks", "/profile"):
            answer = owner.ask(f"/jobs/r1{page}")
            assert answer.status == 200 and "&lt;img src=x&gt;{{7*7}}&#34; style=" in answer.text
            assert "<img src=x" not in answer.text and url.partition("=")[2] not in answer.text

        assert owner.ask("/", Host="localhost:9").status == 200  # as through a tunnel
        assert owner.ask("/", Host="elsewhere.example").status == 403
        assert owner.ask("/", Origin="http://elsewhere.example").status == 403
        assert owner.ask("/", Origin="http://127.0.0.1:9").status == 403
        assert owner.ask("/jobs/r1/cancel", {}).status == 403
        assert owner.ask("/jobs/r1/cancel", {"key": "é"}).status == 403
        assert owner.ask("/jobs/r1/cancel", {"key": "x" * 20_000}).status == 413
        for path in ("/jobs/r9", "/jobs/7", "/jobs/r" + "1" * 300, "/nodes/x", "/jobs?state=x"):
            assert owner.ask(path).status == 404
        assert run.process.poll() is None

        assert owner.ask("/jobs/r1/output.txt").text == MARKUP + "\n"
        saved = owner.ask("/jobs/r1/report.html")
        assert "attachment" in saved.getheader("Content-Disposition") and "is running" in saved.text
        assert owner.act("/jobs/r1/cancel", "/jobs/r1/cancel").getheader("Location") == "/jobs/r1"
        assert run.result().state == "cancelled"
        assert "cancelled" in owner.ask("/jobs?name=IMG").text
        assert "No job matches" in owner.ask("/jobs?state=running").text


def test_in_a_whole_lab_each_sees_what_their_token_may(lab, muster):
    lab.start_worker("a")
    job = lab.hold("--name", "private-name")
    lab.started(job)
    key, pem = certificate.make()
    both = muster.write("tls.pem", (key + pem).decode())
    address = Token.decode(lab.token, "user").addresses[0]
    with serving(muster, "--coordinator", address, "--tls-cert", both) as url:
        assert url.startswith("https://") and "token" not in url
        admin, eve = Visitor(url, pem.decode()), Visitor(url, pem.decode())
        # The dashboard was started with a token in its environment, and must not lend it.
        assert eve.ask("/").status == 401 and eve.ask("/sign-in", {"token": "x"}).status == 401
        with socket.create_server(("127.0.0.1", 0)) as decoy:
            named = (f"127.0.0.1:{decoy.getsockname()[1]}",)
            hers = Token.decode(lab.make_token("user", "eve"), "user")
            form = {"token": dataclasses.replace(hers, addresses=named).encode(), "onward": "//x"}
            entered = eve.ask("/sign-in", form)
            decoy.setblocking(False)
            with pytest.raises(BlockingIOError):
                decoy.accept()
        assert entered.getheader("Location") == "/" and "Secure" in entered.getheader("Set-Cookie")
        admin.ask("/sign-in", {"token": lab.make_token("user", "boss", "--admin")})

        for path in ("/", "/jobs", "/jobs?name=private"):
            assert "private-name" in admin.ask(path).text
            assert "private-name" not in eve.ask(path).text
        for page in ("", "/logs", "/waits", "/report.json", "/output.txt", "/cancel"):
            assert eve.ask(f"/jobs/{job}{page}").status == 403
        assert eve.act(f"/jobs/{job}/cancel").status == 403
        assert eve.act("/", do="drain", node="a").status == 403
        assert (lab.info(job)["state"], lab.node("a")["state"]) == ("running", "busy")
        assert admin.act("/nodes/a", do="drain", node="a", reason="fan").status == 303
        assert lab.node("a")["reason"] == "drained by boss: fan"
        assert "before" in admin.ask(f"/jobs/{job}/logs").text

        page = eve.follow("/")
        next(page)
        assert lab("token", "revoke", "user:eve", "--state-dir", lab.state).code == 0
        list(page)  # it ends
        assert eve.ask("/").status == 401
        admin.act("/sign-out")
        assert admin.ask("/").status == 401


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--listen", "nowhere"], "not HOST:PORT"),
        (["--listen", ":0", "--coordinator", "127.0.0.1:1"], "unencrypted"),
        (["--url", "http://lab.example", "--coordinator", "127.0.0.1:1"], "unencrypted"),
        (["--url", "https://lab.example/muster"], "not a site alone"),
        (["--tls-cert", "missing.pem"], "cannot use missing.pem"),
    ],
)
def test_bad_options_are_refused(muster, options, words):
    result = muster("dashboard", *options)
    assert result.code == 2 and words in result.err and not result.out


def test_behind_a_proxy_it_goes_by_its_public_name(muster):
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = f"127.0.0.1:{free.getsockname()[1]}"
    with serving(muster, "--listen", place, "--url", "https://Lab.example:443/") as url:
        assert url.startswith("https://lab.example/?token=")
        proxy, path = Visitor(f"http://{place}"), url.removeprefix("https://lab.example")
        assert proxy.ask(path, Host="lab.example", Origin="https://lab.example").status == 200
        assert proxy.ask(path, Host="other.example").status == 403
