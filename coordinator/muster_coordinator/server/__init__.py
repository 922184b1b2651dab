"""The gRPC services, the clock that drives the state, and the daemon."""
