# The network that carries a corrected keyframe, with MiVOS's settings (Cheng et al., 2021).
# Add --prefix DIR, and --checkpoint and --model-variant of the network that it is to correct.
version: 1
passes: fusion
resolution_lr: 384
seq_length_lr: 5
batch_size_per_gpu: 4
learning_rate_fusion: 1e-4
hard_pixel_share: 0.15
max_steps: 30000
schedule_steps: 30000
lr_schedule: step
lr_step_interval: 21000
lr_step_factor: 0.1
epoch_end: 100000
