"""A sample shop under attack, with the whole pipeline."""
