"""Finding a job by its name, and keeping the runs that need no service."""
