"""The subcommands. Each imports what it needs when it runs, so that all start fast."""

import argparse
from collections.abc import Callable

Run = Callable[[argparse.Namespace], None]
AddCommand = Callable[[str, str, Run | None], argparse.ArgumentParser]
"""Takes a command's name, its description and what runs it."""
