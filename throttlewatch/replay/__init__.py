"""Simulation: an access log's requests through a policy file, on the log's clock."""
