# What bare --distill does if the student or the teacher is a plugin's own module.
version: 1
distill: true
distill_terms:
  layers:
    kind: standardized
    taps: [convolutions]
    weight: 0.5
  alpha:
    edge_weight: 2
