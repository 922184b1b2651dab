"""The `muster` command, and the Python client: `from muster import Client`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from muster.client import Client
    from muster.errors import BadInput, Denied, HungUp, MusterError, Rejected, Unreachable

__all__ = ["BadInput", "Client", "Denied", "HungUp", "MusterError", "Rejected", "Unreachable"]


def __getattr__(name: str) -> object:
    # On demand, so that `muster --help` does not import gRPC.
    import importlib

    if name not in __all__:
        raise AttributeError(f"module 'muster' has no attribute '{name}'")
    return getattr(
        importlib.import_module("muster.client" if name == "Client" else "muster.errors"), name
    )
