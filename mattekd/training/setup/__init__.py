"""What a run makes before its first step: its network's first weights, and its labels."""
