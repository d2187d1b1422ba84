# RobustVideoMatting, stage 2: longer clips.
version: 1
model_variant: mobilenetv3
dataset: videomatte
epoch_start: 20
epoch_end: 22
resolution_lr: 512
seq_length_lr: 50
learning_rate_backbone: 5e-5
learning_rate_aspp: 1e-4
learning_rate_decoder: 1e-4
