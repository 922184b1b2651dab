import signal

import pytest

pytest.register_assert_rewrite("harness", "lab", "watch_cases")

from harness import Muster  # noqa: E402
from inbox import Inbox  # noqa: E402
from lab import Lab  # noqa: E402


def pytest_configure():
    """Under nohup or `&`, commands would inherit ignored signals. A handler is not inherited."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture
def muster(tmp_path):
    """The installed command, in a folder and a home of its own. No process may outlive a test."""
    command = Muster(tmp_path)
    yield command
    command.finish()


@pytest.fixture
def inbox():
    """A notification service of the test's own."""
    with Inbox() as service:
        yield service


@pytest.fixture
def lab(muster):
    """A cluster's daemons on loopback, of which the coordinator has started."""
    cluster = Lab(muster)
    try:
        cluster.start_coordinator()
        yield cluster
    finally:
        cluster.close()
