"""The connection to ClickHouse, embedded or a server, and its migrations."""
