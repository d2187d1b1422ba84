# What `mattekd distill --megabytes` trains with. It adds the teacher, the footage, the student's
# shape and rounding, and the number of steps.
version: 1
passes: unlabeled
inherit: true
seq_length_lr: 2  # single frames have no loss on coherence, and the student flickers
stream_length: 4
batch_size_per_gpu: 4
freeze_bn: true
deepspeed_config: ds_configs/fp32.json
optimizer: lamb  # its steps are relative to each layer's weights, as the grids are
rounded_rate: 2.5e-2
learning_rate_backbone: 1.5e-3
learning_rate_aspp: 1.5e-3
learning_rate_decoder: 1e-3
learning_rate_refiner: 1e-3
lr_schedule: polynomial  # weights stop jumping between two levels only as the rate falls
lr_power: 1
warmup_steps: 20
ema_decay: 0.99
epoch_end: 1000000
log_train_loss_interval: 10
distill: true
distill_terms:
  backbone:
    kind: l2  # `standardized` would drop each picture's means, which say if anybody is there
    taps: [f3, aspp]
    adapter: false
    weight: 100
    schedule: {0: 1, 1: 0.25}
  decoder:
    kind: l2
    taps: ["decoder.decode[1-4]"]
    weight: 8
    schedule: {0: 1, 1: 0.25}
    skip_mistakes: true
