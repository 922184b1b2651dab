"""Observes and acts on one node. Empty, because the shim imports this package too."""
