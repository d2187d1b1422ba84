# What bare --distill does with a matting teacher. Copy it to change it.
version: 1
distill: true
distill_terms:
  layers:
    kind: standardized
    taps: [convolutions]
