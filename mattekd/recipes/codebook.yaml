# CAUSE's settings (Kim et al., 2023). Add a teacher, and --unlabeled DIR or --prefix DIR.
version: 1
passes: codebook
codebook_size: 2048
resolution_lr: 432  # Its random crops average 320 pixels.
batch_size_per_gpu: 16
learning_rate_codebook: 1e-3
lr_schedule: step  # It drops after each third of the run, so after each epoch.
lr_step_factor: 0.2
epoch_end: 3
