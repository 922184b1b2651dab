"""The worker's loop with its coordinator, and the daemon around it."""
