"""Reaching another process: channels, tokens and sockets."""
