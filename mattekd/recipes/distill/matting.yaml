# What bare --distill does with a matting teacher. Copy it to change it.
version: 1
distill: true
distill_terms:
  layers:
    kind: standardized
    taps: [convolutions]
    weight: 0.5
  backbone:
    kind: standardized
    taps: [f2, f3]
    weight: 3
  decoder:
    kind: standardized
    taps: [aspp, "decoder.decode[1-4]"]
    weight: 2
