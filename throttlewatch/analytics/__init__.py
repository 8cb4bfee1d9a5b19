"""ClickHouse: the connection, migrations, writes, queries and the SQL guard."""
