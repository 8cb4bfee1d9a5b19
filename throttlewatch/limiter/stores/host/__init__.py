"""Counters that the workers of one server share, through files. This package needs POSIX."""
