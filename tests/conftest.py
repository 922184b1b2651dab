import pytest

pytest.register_assert_rewrite("harness")

from harness import Muster  # noqa: E402


@pytest.fixture
def muster(tmp_path):
    """The installed command, in a folder and a home of its own. No process may outlive a test."""
    command = Muster(tmp_path)
    yield command
    command.finish()
