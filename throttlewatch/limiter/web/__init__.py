"""HTTP: one sequence for every request, and a thin adapter for each interface."""
