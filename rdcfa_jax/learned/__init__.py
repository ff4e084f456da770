"""RD-CFA as published: fast training and scoring on the parameters of `rdcfa_jax.network.RdCfa`."""
