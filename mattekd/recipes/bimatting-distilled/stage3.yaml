# BiMatting with a teacher, stage 3: the refiner, at high resolution.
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
optimizer: muon
lr: 3e-4
learning_rate_refiner: 3e-3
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
