"""A user's rows in and their results out, for the commands and for Python."""
