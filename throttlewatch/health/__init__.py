"""Whether the pipeline itself works: probes through each intake, each process's report, and what they add up to."""
