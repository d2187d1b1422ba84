"""`mattekd doctor`: whether the machines of a job can train, and how fast."""
