# BiMatting with a teacher, stage 1: short clips at low resolution.
version: 1
model_variant: bimobilenet
dataset: videomatte
epoch_start: 0
epoch_end: 20
resolution_lr: 512
seq_length_lr: 15
optimizer: muon  # needs ZeRO 0; docs/training.md says what to use on shards
lr: 1e-2
weight_decay: 0.1  # or the weights outgrow the range in which a sign has a gradient
warmup_steps: 20
lr_schedule: polynomial
lr_power: 1
ema_decay: 0.99  # signs flip at every step, and unaveraged BatchNorm statistics lag behind them
distill: true
distill_terms:
  backbone:
    kind: standardized
    taps: [f2, f3]
    weight: 9
  decoder:
    kind: standardized
    taps: [aspp, "decoder.decode[1-4]"]
    weight: 6
