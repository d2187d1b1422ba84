"""The trainer. `command.main` is the way in, and `trainer.Trainer` is the loop."""
