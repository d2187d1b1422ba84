# What each set-up of the study changes in the recipe of `mattekd distill --precision 1bit`.
recipe: {}
labels-alone: {distill: false, distill_terms: null}
bimobilenet: {model_variant: bimobilenet}
adam: {optimizer: adam, weight_decay: 0}
no-carried-states: {stream_length: 1}
constant-rate: {lr_schedule: constant, ema_decay: 0.999}
