"""Where a job's notices go. Nothing here is sent."""

import subprocess
import sys
import traceback

import pytest

from inbox import SECRET
from muster import BadInput
from muster.spec.flags import options_from
from muster.spec.notify import add_recipients
from muster.spec.options import RunOptions
from muster_proto.job_pb2 import JobSpec

URL = f"json://hooks.example/{SECRET}?tags=a,b"


@pytest.fixture
def recipients(tmp_path, monkeypatch):
    monkeypatch.setenv("MUSTER_HOME", str(tmp_path))

    def read(configuration, *given):
        (tmp_path / "config.yaml").write_bytes(configuration.encode())
        add_recipients(spec := JobSpec(), options_from(RunOptions, {"notify": given}).notify)
        return list(spec.notify)

    return read


def test_the_option_replaces_the_default_and_off_turns_it_off(recipients):
    default = f"\ufeffnotify: {URL}\r\n"
    assert recipients(default) == recipients(f"notify:\n- {URL}\n- {URL}") == [URL]
    assert recipients(default, "json://other.example") == ["json://other.example"]
    assert recipients(default, "off") == recipients("notify: off") == []
    assert recipients("") == recipients(f"# notify: {URL}\n") == recipients("notify:") == []


@pytest.mark.parametrize(
    ("configuration", "given", "words"),
    [
        ("", [SECRET], "--notify: give one Apprise URL"),
        ("", [f"{URL} {URL}"], "with no spaces"),
        ("", [f"slak://{SECRET}"], "cannot use this slak:// URL"),
        ("", [f"https://hooks.example/{SECRET}"], "jsons://HOST/PATH"),
        ("", [URL + "x" * 2000], "longer than 2000"),
        ("", [f"{URL}{n}" for n in range(9)], "at most 8"),
        (f"notfy: {URL}", [], "config.yaml:1: notfy: unknown key here; did you mean 'notify'"),
        (f"notify:\n  me: {URL}", [], "config.yaml:1: notify: give a URL"),
    ],
)
def test_a_bad_url_is_refused_and_never_quoted(recipients, configuration, given, words):
    with pytest.raises(BadInput, match=words) as refusal:
        recipients(configuration, *given)
    assert SECRET not in "".join(traceback.format_exception(refusal.value))


def test_a_run_with_a_usual_service_does_not_load_apprise():
    source = f"""
import sys, muster.commands.run as run
run.options_from(run.RunOptions, dict(notify=[{URL!r}]))
sys.exit("apprise" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", source]).returncode == 0
