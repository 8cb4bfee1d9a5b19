"""Counters in Redis or Valkey, shared by every worker and host. This package needs the `redis` extra."""
