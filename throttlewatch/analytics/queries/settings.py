"""ClickHouse settings that several kinds of query share."""

LONGEST_QUERY_SECONDS = 60

WITH_LONG_LISTS = {"max_query_size": 16 * 2**20, "max_execution_time": LONGEST_QUERY_SECONDS}
