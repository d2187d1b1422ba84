# What bare --distill does with a --foundation-teacher.
version: 1
distill: true
foundation_teacher: facebook/dinov2-small
distill_terms:
  foundation:
    kind: cosine
    teacher: foundation
    taps: [f4]
