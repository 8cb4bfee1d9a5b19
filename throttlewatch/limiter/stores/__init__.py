"""Where counters live: in this process, in files that a server's workers share, or in Redis."""
