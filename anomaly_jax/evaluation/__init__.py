"""Runs a model over many inputs, and writes its verdicts or its metrics."""
