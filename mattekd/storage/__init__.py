"""Files: weights, engine checkpoints, downloads and safe writing."""
