"""The terms that recipes can name with no plugin.

In the formulas, s is the student's tap after its adapter, t is the teacher's, and τ is the
temperature. Each is averaged over frames and places. A term that names no paper follows none.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mattekd.distill.codebook import read_codebook
from mattekd.distill.terms.base import Term, register_term
from mattekd.distill.terms.standard import standard_distance, standardise
from mattekd.errors import MattekdError
from mattekd.model.blocks.layers import FloatConv2d
from mattekd.paths import user_path


def _squared_error(student: Tensor, teacher: Tensor) -> Tensor:
    return F.mse_loss(student, teacher, reduction="none")


@dataclass
class _Softened(Term):
    temperature: float = 1

    def __post_init__(self) -> None:
        if not 0 < self.temperature < math.inf:
            raise MattekdError(f"temperature must be above 0, not {self.temperature}.")

    def _divergence(self, student: Tensor, teacher: Tensor, dim: int) -> Tensor:
        """Return KL's summands, plus q − p: that sums to 0, and makes each safe to weight."""
        log_q, log_p = ((x / self.temperature).log_softmax(dim) for x in (student, teacher))
        return log_p.exp() * (log_p - log_q - 1) + log_q.exp()


@register_term("l2")
class L2(Term):
    """(s − t)².

    Romero et al., "FitNets: Hints for Thin Deep Nets", 2015, arXiv:1412.6550.
    """

    def error(self, student: Tensor, teacher: Tensor) -> Tensor:
        return _squared_error(student, teacher)


@register_term("standardized")
class Standardized(Term):
    """(z(s) − z(t))², where z gives each channel of each clip a mean of 0 and a variance of 1.

    That is 2 × (1 − correlation): 0 for equal features, and about 2 for unrelated ones.

    After Cao et al., "PKD: General Distillation Framework for Object Detectors via Pearson
    Correlation Coefficient", 2022, arXiv:2207.02039.
    """

    def error(self, student: Tensor, teacher: Tensor) -> Tensor:
        return _squared_error(standardise(student), standardise(teacher))

    def mean_error(self, student: Tensor, teacher: Tensor) -> Tensor:
        return standard_distance(student, teacher)


@register_term("cosine")
class Cosine(Term):
    """1 − s·t / (‖s‖ ‖t‖), with the channels of each place as a vector."""

    default_taps = ("f4",)

    def error(self, student: Tensor, teacher: Tensor) -> Tensor:
        return 1 - F.cosine_similarity(student, teacher, dim=2).unsqueeze(2)


@register_term("attention")
class Attention(Term):
    """(a(s) − a(t))², where a is the mean of x² over channels, scaled to a mean square of 1.

    Zagoruyko and Komodakis, "Paying More Attention to Attention", 2017.
    """

    compares_channels = False

    def error(self, student: Tensor, teacher: Tensor) -> Tensor:
        def energy(clips: Tensor) -> Tensor:
            places = clips.square().mean(2, keepdim=True).flatten(-2)
            unit = F.normalize(places, dim=-1) * places.shape[-1] ** 0.5
            return unit.unflatten(-1, clips.shape[-2:])

        return _squared_error(energy(student), energy(teacher))


@register_term("channel_kl")
class ChannelKL(_Softened):
    """τ² KL(softmax(t / τ) ‖ softmax(s / τ)), with a softmax over the places of each channel.

    Shu et al., "Channel-wise Knowledge Distillation for Dense Prediction", 2021, arXiv:2011.13256.
    """

    temperature: float = 4

    def error(self, student: Tensor, teacher: Tensor) -> Tensor:
        parts = self._divergence(student.flatten(-2), teacher.flatten(-2), dim=-1)
        return (self.temperature**2 * parts.shape[-1] * parts).view(student.shape)


@register_term("affinity")
class Affinity(Term):
    """(cos(s[i], s[j]) − cos(t[i], t[j]))² for all places i and j, of at most `side` × `side`.

    Liu et al., "Structured Knowledge Distillation for Semantic Segmentation", 2019.
    """

    default_taps = ("aspp", "decoder.decode[1-4]")
    compares_channels = False
    side: int = 16

    def __post_init__(self) -> None:
        if self.side < 2:
            raise MattekdError(f"side must be at least 2, not {self.side}.")

    def error(self, student: Tensor, teacher: Tensor) -> Tensor:
        height, width = (min(side, self.side) for side in student.shape[-2:])

        def cosines(clips: Tensor) -> Tensor:
            pooled = F.adaptive_avg_pool2d(clips.flatten(0, 1), (height, width))
            places = F.normalize(pooled.flatten(2), dim=1)
            return places.mT @ places

        error = _squared_error(cosines(student), cosines(teacher))
        return error.view(*student.shape[:2], -1, height, width)


@register_term("alpha")
class Alpha(Term):
    """|s − t|, of the two alphas."""

    default_taps = ("pha",)

    def error(self, student: Tensor, teacher: Tensor) -> Tensor:
        return (student - teacher).abs()


@register_term("foreground")
class Foreground(Term):
    """|s − t| of the foregrounds, times the teacher's alpha: at 0, a foreground means nothing."""

    default_taps = ("rgba",)

    def error(self, student: Tensor, teacher: Tensor) -> Tensor:
        return (student[:, :, :3] - teacher[:, :, :3]).abs() * teacher[:, :, -1:]


@register_term("segmentation")
class Segmentation(_Softened):
    """τ² KL(σ(t / τ) ‖ σ(s / τ)), of the logits of being a person.

    Hinton et al., "Distilling the Knowledge in a Neural Network", 2015, arXiv:1503.02531.
    """

    default_taps = ("seg",)
    temperature: float = 2

    def error(self, student: Tensor, teacher: Tensor) -> Tensor:
        ours, theirs = student / self.temperature, teacher / self.temperature
        cross_entropy, entropy = (
            F.binary_cross_entropy_with_logits(x, theirs.sigmoid(), reduction="none")
            for x in (ours, theirs)
        )
        return self.temperature**2 * (cross_entropy - entropy)


@register_term("temporal")
class Temporal(Term):
    """(Δz(s) − Δz(t))², where Δ is the change from frame to frame, and z as in `standardized`."""

    default_taps = ("aspp", "decoder.decode[1-4]")
    least_frames = 2

    def error(self, student: Tensor, teacher: Tensor) -> Tensor:
        return _squared_error(*(standardise(x).diff(dim=1) for x in (student, teacher)))


@register_term("state")
class State(L2):
    """(s − t)² of the recurrent states, which tanh has already put on one scale."""

    default_taps = ("r[1-4]",)


@register_term("codebook")
class Concepts(_Softened):
    """KL(softmax(cos(t, c) / τ) ‖ softmax(s)), with a softmax over a codebook's concepts c.

    The adapter gives a logit for each concept. The codebook is CAUSE's (Kim et al., 2023).
    """

    default_taps = ("f4",)
    temperature: float = 0.1
    file: str = "codebook.npy"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._vectors = F.normalize(read_codebook(user_path(self.file)), dim=1)

    def adapter(self, student_channels: int, teacher_channels: int, needed: bool) -> nn.Module:
        concepts, channels = self._vectors.shape
        if channels != teacher_channels:
            raise MattekdError(
                f"{self.file} is for a tap of {channels} channels, and the teacher's has "
                f"{teacher_channels}. Use the teacher and the tap that it was trained from."
            )
        return FloatConv2d(student_channels, concepts, 1)

    def error(self, student: Tensor, teacher: Tensor) -> Tensor:
        self._vectors = self._vectors.to(teacher.device)
        cosines = torch.einsum("btdhw,kd->btkhw", F.normalize(teacher, dim=2), self._vectors)
        return self._divergence(student * self.temperature, cosines, dim=2).sum(2, keepdim=True)
