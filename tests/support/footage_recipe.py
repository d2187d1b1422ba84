"""The settings of `mattekd distill`, in miniature."""

from itertools import count

from mattekd.training.streams import place_of

LONG_FIRST = next(
    seed
    for seed in count()
    if all(place_of(seed, name, 0, 4).length == 4 for name in ("lr", "unlabeled"))
)
"""A seed whose first streams last four steps."""
THIN = "{decode3: 6, decode2: 4}"
LAYERS = "{layers: {kind: l2, taps: ['decoder.decode[1-4]', r2, f3], skip_mistakes: true}}"


def footage_settings(keyer, people, tmp_path):
    return {
        "prefix": None,
        "backbone_weights": None,
        "passes": "unlabeled",
        "unlabeled": people,
        "labels": tmp_path / "labels",
        "teacher_checkpoint": keyer,
        "model_variant": "tiny_lean",
        "widths": THIN,
        "inherit": True,
        "resolution_lr": 96,
        "frame_size": 64,
        "stream_length": 4,
        "lr": 1e-3,
    }
