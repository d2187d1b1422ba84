# What `mattekd distill --precision 1bit` trains with. It adds the teacher, the footage and the
# number of steps. docs/footage.md gives the reasons for these values.
version: 1
model_variant: bimobilenet
passes: unlabeled
frame_size: 128
resolution_lr: 192
seq_length_lr: 1
stream_length: 4
batch_size_per_gpu: 8
deepspeed_config: ds_configs/fp32.json
optimizer: muon
lr: 6e-3
weight_decay: 0.1
warmup_steps: 20
ema_decay: 0.999
epoch_end: 1000000
log_train_loss_interval: 10
distill: true
