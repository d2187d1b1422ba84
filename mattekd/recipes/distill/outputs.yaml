# What bare --distill does with an ONNX teacher, which has no features.
version: 1
distill: true
distill_terms:
  alpha:
    edge_weight: 2
