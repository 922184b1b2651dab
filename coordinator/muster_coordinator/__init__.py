"""Decides: plans, verdicts and the life of each job."""
