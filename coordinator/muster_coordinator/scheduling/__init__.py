"""The queue: what may enter it, and what in it starts where. Time is passed in."""
