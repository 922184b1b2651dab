"""Python imports this at start-up. It arms the sentinel, then yields to any other sitecustomize."""

import importlib
import os
import sys


def _arm_and_chain() -> None:
    if "MUSTER_SNAPSHOT" in os.environ:
        importlib.import_module("muster_sentinel.frozen").install()
    try:  # noqa: SIM105 (contextlib would cost every process an import)
        importlib.import_module("muster_sentinel.arming").arm()
    except Exception:
        pass  # the rank is reported as unwatched; it must still run

    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    own = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


_arm_and_chain()
