"""A site: local training, DP-SGD, the privacy ledger, and the gRPC client that dials the coordinator."""
