"""Other limiters' logs: reading them, and storing each line once."""
