"""The messages that Muster sends and stores, and the few rules that both ends share."""
