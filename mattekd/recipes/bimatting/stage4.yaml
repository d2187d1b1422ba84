# BiMatting, stage 4: fine detail, from stills.
version: 1
model_variant: bimobilenet
dataset: imagematte
epoch_start: 23
epoch_end: 28
resolution_lr: 512
seq_length_lr: 20
train_hr: true
resolution_hr: 2048
seq_length_hr: 6
learning_rate_backbone: 1e-5
learning_rate_aspp: 1e-5
learning_rate_decoder: 5e-5
learning_rate_refiner: 2e-4
