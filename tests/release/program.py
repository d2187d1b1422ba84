"""A user's program, written against the releases. Both their code and today's run it."""

import shlex

import numpy as np
import torch

from mattekd import evaluation, inference, train_loss
from mattekd.model import MattingNetwork, load_network
from tests.release.interface import FIRST, METRICS, SECOND

VARIANTS = {}
VARIANTS[FIRST] = [
    "mobilenetv3",
    "resnet50",
    "bimobilenet",
    "bimobilenet_float",
    "bimobilenet_float_weights",
]
VARIANTS[SECOND] = [*VARIANTS[FIRST], "bimobilenet_small", "mobilenetv3_small", "mobilenetv3_lean"]
VIDEOS, PHOTOGRAPHS = 3, 6
"""In the footage. Each is short enough for one file of labels."""

PLUGIN = """
import torch.nn.functional as F
from mattekd.distill.terms import Term, register_term


@register_term("huber")
class Huber(Term):
    delta: float = 1
    default_taps = ("f2",)
    compares_channels = True
    least_frames = 1

    def error(self, student, teacher):
        return F.huber_loss(student, teacher, reduction="none", delta=self.delta)
"""

_TINY = (
    "train --prefix data --backbone-weights none --resolution-lr 64 --seq-length-lr 2 "
    "--num-workers 0 --seed 1 --disable-validation --disable-progress-bar --schedule-steps 4 "
    "--log-train-loss-interval 1"
)
RUNS = {}
RUNS[FIRST] = {
    "distilled": f"{_TINY} --passes matting --model-variant bimobilenet --distill "
    "--teacher-checkpoint teacher.pth --deepspeed_config ds_configs/fp32_zero1_clip.json",
    "fusion": f"{_TINY} --passes fusion --checkpoint teacher.pth --learning-rate-fusion 0.01",
    "codebook": f"{_TINY} --passes codebook --teacher-checkpoint teacher.pth --codebook-size 8 "
    "--codebook-cell 1",
}
RUNS[SECOND] = RUNS[FIRST] | {
    "labelled": f"{_TINY} --passes unlabeled --unlabeled footage --labels {{folder}}/labels "
    "--distill --teacher-checkpoint keyer.pth --plugin documented_slim.py "
    "--model-variant slim_lean --widths '{deepest: 24}' --frame-size 48 --lr 0.001 "
    "--stream-length 2 --ema-decay 0.5",
}
OWN_TERM = (
    f"{_TINY} --passes matting --checkpoint teacher.pth --distill --teacher-checkpoint teacher.pth "
    "--plugin huber.py --config terms.yaml"
)

_CLIP = "infer --input-source clip --input-type frames --disable-progress --output-alpha {out}"
MATTES = {}
MATTES[FIRST] = {
    "weights": f"{_CLIP} --checkpoint teacher.pth --downsample-ratio 0.5",
    "safetensors": f"{_CLIP} --checkpoint teacher.safetensors",
    "onnx": f"{_CLIP} --checkpoint teacher.onnx --downsample-ratio 0.5",
    "fixed_onnx": f"{_CLIP} --checkpoint fixed.onnx",
    "bits": f"{_CLIP} --checkpoint student.bits",
    "keyframe": f"{_CLIP} --checkpoint teacher.pth --keyframe 1=key.png --keyframe-reach 2",
    "fusion": f"{_CLIP} --checkpoint teacher.pth --keyframe 1=key.png --keyframe-reach 2 "
    "--fusion-checkpoint fusion/checkpoint/fusion.safetensors",
}
MATTES[SECOND] = MATTES[FIRST] | {
    "described": f"{_CLIP} --checkpoint student-as-left/student.pth",
    "described_onnx": f"{_CLIP} --checkpoint student-as-left/student.onnx",
    "int8": f"{_CLIP} --checkpoint int8.onnx",
    "alpha_only": f"{_CLIP} --checkpoint alpha.onnx",
    "bits_2": f"{_CLIP} --checkpoint version-2.bits",
    "bits_3": f"{_CLIP} --checkpoint version-3.bits",
}


def distilling(minutes):
    flags = "--teacher keyer.pth --footage footage --speedup 1.01 --output student"
    return ["distill", *flags.split(), f"--minutes={minutes}"]


def training(command, folder, steps):
    places = [f"--log-dir={folder}/log", f"--checkpoint-dir={folder}/checkpoint"]
    words = shlex.split(command.replace("{folder}", str(folder)))
    return [*words, *places, f"--max-steps={steps}", "--resume=auto"]


def layouts(release):
    """Return the keys and shapes of every network that can be built."""
    with torch.device("meta"):
        networks = {variant: MattingNetwork(variant) for variant in VARIANTS[release]}
        networks["fast"] = MattingNetwork(
            variant="mobilenetv3", refiner="fast_guided_filter", pretrained_backbone=False
        )
    return {
        name: {key: list(value.shape) for key, value in network.state_dict().items()}
        for name, network in networks.items()
    }


@torch.no_grad()
def results(release, folder):
    """Return what each call of docs/python.md gives."""
    random = torch.Generator().manual_seed(0)
    src, true_fgr = torch.rand(2, 1, 2, 3, 128, 128, generator=random)
    true_pha = (3 * torch.rand(1, 2, 1, 128, 128, generator=random) - 1).clamp(0, 1)
    model = load_network(folder / "teacher.pth")
    fgr, pha, *rec = model(src, *[None] * 4, downsample_ratio=0.5)
    seg, *_ = model(src, segmentation_pass=True)
    named = model.predict(src, rec, 0.5, False)
    binary = load_network(folder / "distilled/checkpoint").predict(src, [None] * 4, 1, False)
    coarse = (clip[..., ::8, ::8] for clip in (fgr, pha))
    values = {
        "matting": [fgr, pha, *rec],
        "one frame": model(src[:, 0], *rec, downsample_ratio=0.5),
        "segmentation": [seg, model.predict(src, [None] * 4, 1, True).seg],
        "predict": [named.fgr, named.pha, *named.rec],
        "coarse": [list(binary.coarse_fgr.shape), list(binary.coarse_pha.shape)],
        "matting_loss": train_loss.matting_loss(fgr, pha, true_fgr, true_pha),
        "hard": train_loss.matting_loss(fgr, pha, true_fgr, true_pha, lvl=3, hard_share=0.5),
        "coarse_matting_loss": train_loss.coarse_matting_loss(*coarse, true_fgr, true_pha),
        "segmentation_loss": train_loss.segmentation_loss(seg, true_pha, counted=true_pha > 0),
    }
    for name in METRICS:
        clips = (pha, true_pha) if name.startswith("pha") else (fgr, true_fgr, true_pha)
        values[name] = getattr(evaluation, name)(*clips)
    return values if release == FIRST else values | _later_results(folder, src[0])


def _later_results(folder, clip):
    frames = np.ascontiguousarray((255 * clip).byte().permute(0, 2, 3, 1))
    student = load_network(folder / "student-as-left/student.pth")
    values = {"description": [student.frame_size or 0, student.widths]}
    for name in ("teacher.pth", "teacher.onnx"):
        stream = inference.MattingStream(folder / name, downsample_ratio=0.5, device="cpu")
        values[name] = [torch.from_numpy(np.dstack(stream.matte(frame))) for frame in frames]
    return values | {"frames": torch.from_numpy(frames)}
