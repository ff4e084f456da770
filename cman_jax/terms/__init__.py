"""The extra terms of a score, one in each file. `anomaly_jax.models.terms` says how to add one."""
