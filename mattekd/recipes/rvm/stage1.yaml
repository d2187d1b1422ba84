# RobustVideoMatting, stage 1: short clips at low resolution.
version: 1
model_variant: mobilenetv3
dataset: videomatte
epoch_start: 0
epoch_end: 20
resolution_lr: 512
seq_length_lr: 15
learning_rate_backbone: 1e-4
learning_rate_aspp: 2e-4
learning_rate_decoder: 2e-4
