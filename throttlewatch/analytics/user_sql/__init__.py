"""Users' own SQL: what it may do, and its results as text."""
