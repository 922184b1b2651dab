"""Readers of saved output. They are given bytes and open nothing; `diagnosis` joins them."""
