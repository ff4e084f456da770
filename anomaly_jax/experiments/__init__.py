"""Runs a grid of config changes over several seeds: `python -m anomaly_jax.experiments --help`."""
