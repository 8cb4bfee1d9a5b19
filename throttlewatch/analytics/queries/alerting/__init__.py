"""The queries behind alerts. Times and lengths of time are in milliseconds, counted from the epoch."""
