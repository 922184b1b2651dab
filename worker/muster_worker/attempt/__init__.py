"""Carrying out one attempt's orders on this node."""
