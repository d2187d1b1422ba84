# The study's set-ups: a description, and what each adds to base.yaml.
# TEACHER, FOUNDATION and OUTPUT stand for run.py's arguments. `needs` runs first, with seed 1.
none:
  about: no teacher
none_equal_time:
  about: no teacher, for at least as long
  length: 1.5  # Check it against the table's seconds.
default:
  about: bare `--distill`
  settings: &taught {distill: true, teacher_checkpoint: TEACHER}
default_and_temporal:
  about: bare `--distill`, and `temporal`
  settings:
    <<: *taught
    distill_terms:
      layers: {kind: standardized, taps: [convolutions], weight: 0.5}
      backbone: {kind: standardized, taps: [f2, f3], weight: 3}
      decoder: {kind: standardized, taps: [aspp, "decoder.decode[1-4]"], weight: 2}
      temporal: {taps: [project_mat, "decoder.decode[3-4]"], weight: 4}
layers:
  about: standardised, on the convolutions alone
  settings: {<<: *taught, distill_terms: {standardized: {weight: 4}}}
cosine:
  about: cosine, on `f3`
  settings: {<<: *taught, distill_terms: {cosine: {taps: [f3], weight: 4}}}
concepts:
  helper: true
  settings:
    teacher_checkpoint: TEACHER
    passes: codebook
    codebook: OUTPUT/concepts.npy
    codebook_tap: f3
    codebook_size: 64
    codebook_cell: 1
    learning_rate_codebook: 1e-2
codebook:
  about: codebook of 64, on `f3`
  needs: concepts
  settings:
    <<: *taught
    distill_terms: {codebook: {taps: [f3], file: OUTPUT/concepts.npy, weight: 2}}
attention:
  about: attention transfer, on the blocks
  settings:
    <<: *taught
    distill_terms: {attention: {taps: &blocks [f2, f3, aspp, "decoder.decode[1-4]"], weight: 4}}
channel_kl:
  about: channel-wise KL, on the blocks
  settings: {<<: *taught, distill_terms: {channel_kl: {taps: *blocks, weight: 4}}}
affinity:
  about: affinity, on the blocks
  settings: {<<: *taught, distill_terms: {affinity: {taps: *blocks, weight: 20}}}
outputs:
  about: alpha and foreground, weighted to the edge
  settings: {<<: *taught, distill_terms: {alpha: {edge_weight: 2}, foreground: {edge_weight: 2}}}
video:
  about: temporal and recurrent states
  settings: {<<: *taught, distill_terms: {temporal: {weight: 2}, state: {weight: 4}}}
bimatting:
  about: "BiMatting's: summed L2 norms against an untrained copy"
  settings:
    distill: true
    teacher_checkpoint: OUTPUT/untrained.pth
    distill_terms:
      # Its hooks reach the float convolutions only. A term is a mean, so the weight is their number.
      norm:
        taps: [backbone.feature.0.conv1, decoder.decode0.conv.5, decoder.decode0.conv_1x1.5, project_mat.conv]
        weight: 4
foundation:
  about: DINOv2 alone
  settings: {distill: true, foundation_teacher: FOUNDATION}
float:
  helper: true
  settings: {<<: *taught, model_variant: bimobilenet_float}
float_weights:
  helper: true
  needs: float
  settings: {<<: *taught, model_variant: bimobilenet_float_weights, checkpoint: OUTPUT/float-1/checkpoint}
staged:
  about: bare `--distill` in three stages of binarisation, each of full length
  needs: float_weights
  settings: {<<: *taught, checkpoint: OUTPUT/float_weights-1/checkpoint}
unlabeled:
  about: no labels, bare `--distill`, at 128 pixels
  length: 4
  # In the smallest crops of 96 pixels, the teacher's labels are poor.
  settings: {<<: *taught, resolution_lr: 128, passes: unlabeled, unlabeled: OUTPUT/unlabeled}
