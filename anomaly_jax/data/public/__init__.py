"""Public and built-in data sets, and their downloads."""
