"""Writing to the user's terminal."""
