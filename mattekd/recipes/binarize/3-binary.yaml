# It ends where recipes/bimatting/stage1.yaml does, so stage 2 can follow.
version: 1
model_variant: bimobilenet
distill: true
epoch_start: 14
epoch_end: 20
