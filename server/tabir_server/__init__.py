"""The coordinator: the round engine, the run folder, and the gRPC service that sites dial."""
