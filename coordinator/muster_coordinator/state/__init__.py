"""The jobs and nodes as they stand, and the committing of each change."""
