# What bare --distill does with a --foundation-teacher.
version: 1
distill: true
distill_terms:
  foundation:
    kind: cosine
    teacher: foundation
    taps: [f4]
