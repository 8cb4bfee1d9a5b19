"""Everything that adds rows or removes them."""
