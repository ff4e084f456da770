"""CMAN's autoencoder, estimator and memory, as Flax modules that know no file or config."""
