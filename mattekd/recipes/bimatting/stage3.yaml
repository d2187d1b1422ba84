# BiMatting, stage 3: the refiner, at high resolution.
version: 1
model_variant: bimobilenet
dataset: videomatte
epoch_start: 22
epoch_end: 23
resolution_lr: 512
seq_length_lr: 40
train_hr: true
resolution_hr: 2048
seq_length_hr: 6
learning_rate_backbone: 1e-5
learning_rate_aspp: 1e-5
learning_rate_decoder: 1e-5
learning_rate_refiner: 2e-4
