"""All parties on one machine: in memory, on workers, on Ray, over gRPC or with Docker Compose."""
