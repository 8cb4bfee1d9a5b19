"""ClickHouse settings that several kinds of query share."""

LONGEST_QUERY_SECONDS = 60

WITH_LONG_LISTS = {"max_query_size": 16 * 2**20, "max_execution_time": LONGEST_QUERY_SECONDS}

WITHOUT_COMPILING = {"compile_expressions": 0, "compile_aggregate_expressions": 0, "compile_sort_description": 0}
"""ClickHouse compiles the third query of each shape, which takes longer than it saves where someone is waiting."""
