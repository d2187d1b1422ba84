"""Commands that drive the trainer: `distill`, `doctor` and `demo`."""
