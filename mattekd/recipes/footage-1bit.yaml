# What `mattekd distill --precision 1bit` trains with. It adds the teacher and the footage, and fits
# the frame size and the number of steps to its time. docs/results.md has its results.
version: 1
model_variant: bimobilenet_small
backbone_weights: none
passes: unlabeled
frame_size: 256  # below 160, the error rises
resolution_lr: 256
seq_length_lr: 1
stream_length: 2  # the running mean needs one earlier frame; more would show fewer pictures
batch_size_per_gpu: 8
deepspeed_config: ds_configs/fp32.json
optimizer: muon
lr: 1e-2
weight_decay: 0.1  # or the weights outgrow the range in which a sign has a gradient
warmup_steps: 20
lr_schedule: polynomial  # a straight line, which gave less error than a constant rate
lr_power: 1
ema_decay: 0.99  # signs flip at every step, and unaveraged BatchNorm statistics lag behind them
schedule_steps: 20000
max_steps: 20000
epoch_end: 1000000
log_train_loss_interval: 10
distill: true
distill_terms:
  backbone:
    kind: standardized
    taps: [f2, f3]
    weight: 3
  decoder:
    kind: standardized
    taps: [aspp, "decoder.decode[1-4]"]
    weight: 2
