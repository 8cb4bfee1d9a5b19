"""One module for each subject: its tables, and the functions that read and write them."""
