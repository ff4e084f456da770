"""Array operations: precision, convolution, batch norm, resampling and coresets."""
