"""Alert rules: their kinds, the shipped ones, and the file that changes them or adds to them."""
