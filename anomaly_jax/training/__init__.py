"""The training loop, its checkpoints, and the folder of a run."""
