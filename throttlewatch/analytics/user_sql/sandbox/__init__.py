"""Runs users' queries in a process that can be killed, on hard links to the embedded store's files.

ClickHouse cannot interrupt every query, and does not count all the memory that one takes. The engine that stores events
therefore never runs one.
"""
