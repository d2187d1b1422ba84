# What `mattekd distill` trains with. It adds the teacher, the footage, the student's shape and the
# number of steps. docs/footage.md gives the reasons for these values.
version: 1
passes: unlabeled
inherit: true
seq_length_lr: 2
stream_length: 8
batch_size_per_gpu: 2
deepspeed_config: ds_configs/fp32_zero1_clip.json
freeze_bn: true
learning_rate_backbone: 2e-5
learning_rate_aspp: 5e-5
learning_rate_decoder: 3e-4
learning_rate_refiner: 5e-4
warmup_steps: 20
lr_schedule: polynomial
lr_power: 1
ema_decay: 0.9999
epoch_end: 1000000
log_train_loss_interval: 10
distill: true
distill_terms:
  decoder:
    kind: l2
    taps: ["decoder.decode[1-4]"]
    weight: 8
    schedule: {0: 1, 1: 0.25}  # the labels come from larger frames, so they get the last word
    skip_mistakes: true
