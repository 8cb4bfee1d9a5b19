"""Counters that the workers of one server share, through a file in memory. This package needs POSIX."""
