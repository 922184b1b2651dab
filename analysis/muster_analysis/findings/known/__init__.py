"""The rows of known_failures.py, by subject."""
