"""Which receiver hears of which alert and when, in what words, and what became of it."""
