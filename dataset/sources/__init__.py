"""Finding and pairing the files of a set."""
