"""The plugin behind `make test-fast`: only the tests that start no process and load no torch.

Nothing lists them. A test is left out if it asks for the `muster` fixture, and skipped at the
moment at which it would start a process or import torch.
"""

import sys

import pytest


def _skip_if_impure(event, arguments):
    if event in ("subprocess.Popen", "os.fork") or (event == "import" and arguments[0] == "torch"):
        pytest.skip("starts a process or loads torch", allow_module_level=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection(session):
    # Under xdist, only the workers collect, and their parent must be free to start them.
    if not session.config.pluginmanager.has_plugin("dsession"):
        sys.addaudithook(_skip_if_impure)


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if "muster" not in item.fixturenames]
