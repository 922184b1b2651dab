"""Looking at running ranks, from their heartbeats and from /proc."""
