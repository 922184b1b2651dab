"""The two SQLite databases: jobs and nodes, and jobs' output."""
