"""The only folder that is added to a job's PYTHONPATH."""
