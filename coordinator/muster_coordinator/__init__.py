"""Decides: the life of each job, and which node does what."""
