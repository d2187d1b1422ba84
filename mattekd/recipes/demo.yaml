# What `mattekd demo` trains with: tiny clips, from scratch, in minutes on a CPU.
version: 1
backbone_weights: none
bn_momentum: 0.1  # MobileNetV3's own 0.01 needs thousands of steps to settle.
resolution_lr: 64
seq_length_lr: 2
batch_size_per_gpu: 4
num_workers: 0
learning_rate_backbone: 2e-3
learning_rate_aspp: 2e-3
learning_rate_decoder: 4e-3
lr_schedule: cosine
warmup_steps: 5
epoch_end: 1000
validation_interval: 1000
seed: 0
resume: auto
