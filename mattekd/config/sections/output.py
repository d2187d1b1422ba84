from pathlib import Path

from mattekd.config.sections import Section
from mattekd.config.values import Count, UserPath, Whole


class OutputSettings(Section):
    """Logs, validation and checkpoints"""

    log_dir: UserPath = Path("log")
    """The folder for TensorBoard's events, metrics.jsonl and a copy of the settings."""
    checkpoint_dir: UserPath = Path("checkpoint")
    """The folder for the checkpoints to resume from, and for the trained weights."""
    run_name: str | None = None
    """Write to a new subfolder NAME-DATE-TIME of both --log-dir and --checkpoint-dir."""
    log_train_loss_interval: Count = 20
    """Log the losses and other numbers once in this many iterations."""
    log_train_images_interval: Count = 500
    """Log pictures of a batch once in this many iterations."""
    log_gradient_interval: Whole = 200
    """Log each distillation term's share of the gradient once in this many iterations, or with 0
    never. It takes a backward pass for each term, and one for the task."""
    profile: bool = False
    """Write a trace of torch's profiler to --log-dir: the third to fifth iteration on rank 0."""
    checkpoint_save_interval: Count = 500
    """Save a checkpoint once in this many iterations."""
    keep_checkpoints: Count = 3
    """Keep this many of the newest checkpoints, and delete the older ones."""
    keep_epochs: Count | None = None
    """Keep this many of the newest epoch-N.pth files. By default all are kept."""
    validation_interval: Count | None = None
    """Validate once in this many iterations. By default, validation follows each epoch."""
    disable_validation: bool = False
    """Do not validate, and need no validation data."""
    disable_progress_bar: bool = False
    """Do not show a progress bar."""
