# Binarisation in steps (Martinez et al., 2020). First bimobilenet's float twin.
version: 1
model_variant: bimobilenet_float
distill: true
epoch_start: 0
epoch_end: 8
