version: 1
model_variant: bimobilenet_float_weights
distill: true
epoch_start: 8
epoch_end: 14
