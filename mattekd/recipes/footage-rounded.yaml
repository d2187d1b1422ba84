# What `mattekd distill --megabytes` puts on top of footage.yaml.
version: 1
deepspeed_config: ds_configs/fp32.json
optimizer: lamb  # its steps are relative to each layer's weights, as the grids are
rounded_rate: 8e-3
learning_rate_backbone: 5e-4
learning_rate_aspp: 5e-4
learning_rate_decoder: 3e-4
learning_rate_refiner: 5e-4
lr_schedule: polynomial  # weights stop jumping between two levels only as the rate falls
lr_power: 1
ema_decay: 0.99
distill_terms:
  backbone:
    kind: standardized
    taps: [f3, aspp]
    adapter: false
    weight: 3
  decoder:
    kind: l2
    taps: ["decoder.decode[1-4]"]
    weight: 8
    skip_empty: true
