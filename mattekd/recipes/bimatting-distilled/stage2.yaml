# BiMatting with a teacher, stage 2: longer clips.
version: 1
model_variant: bimobilenet
dataset: videomatte
epoch_start: 20
epoch_end: 22
resolution_lr: 512
seq_length_lr: 20
optimizer: muon
lr: 1e-3
weight_decay: 0.1
warmup_steps: 20
lr_schedule: polynomial
lr_power: 1
ema_decay: 0.99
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
