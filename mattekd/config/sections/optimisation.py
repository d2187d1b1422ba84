from typing import Annotated, Literal

from pydantic import Field

from mattekd.config.sections import Section
from mattekd.config.values import Amount, Count, Positive, Share, Whole


class OptimisationSettings(Section):
    """Optimisation"""

    optimizer: str = "adam"
    """The optimizer: adam, adamw, sgd (with a momentum of 0.9), lamb, muon, lion, adagrad,
    adadelta, adamax, nadam, radam, rmsprop, or one that a --plugin registers. Lamb, Muon and NAdam
    need ZeRO stage 0. Muon takes the same learning rates as Adam."""
    weight_decay: Amount | None = None
    """The optimizer's weight decay, on all trained parameters. By default it is 0.01 for adamw,
    and 0 for the others."""
    ema_decay: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Validate and save a moving average of the weights, which keeps this share of itself in each
    iteration. 0.999 is usual, and 0 keeps no average."""
    lr: Positive | None = None
    """Set every --learning-rate-* to this value, except those that are given along with it."""
    learning_rate_backbone: Amount = 1e-4
    """The learning rate of the backbone. A rate of 0 freezes a part of the network."""
    learning_rate_aspp: Amount = 2e-4
    """The learning rate of the ASPP, which lies between the backbone and the decoder."""
    learning_rate_decoder: Amount = 2e-4
    """The learning rate of the decoder and its output layers, or of a plugin's whole network."""
    learning_rate_refiner: Amount | None = None
    """The learning rate of the refiner, which runs with --train-hr, with --frame-size, and in a
    lean network. By default it is the decoder's."""
    rounded_rate: Positive | None = None
    """The learning rate of the weights that --quantize gives up to three levels. With more levels
    it falls as their step does. By default they have their part's rate."""
    learning_rate_fusion: Positive = 1e-4
    """The learning rate of the keyframe fusion network, which --passes fusion trains."""
    hard_pixel_share: Share = 1.0
    """In the second half of the run, alpha's L1 loss counts only this share of each frame's
    pixels, those with the largest error."""
    lr_schedule: Literal["constant", "step", "polynomial", "cosine"] = "constant"
    """The curve along which all learning rates fall during the run."""
    warmup_steps: Whole = 0
    """The number of iterations at the start over which the learning rates rise linearly."""
    schedule_steps: Count | None = None
    """The length of --lr-schedule in iterations. By default it ends with --epoch-end."""
    schedule_minutes: Positive | None = None
    """End the run after this many minutes, counting its set-up and the time before a resume, and
    fit the schedule to that time in place of --schedule-steps."""
    lr_step_interval: Count | None = None
    """The iterations between drops of --lr-schedule step. By default, a third of its length."""
    lr_step_factor: Share = 0.1
    """Each drop of --lr-schedule step multiplies the learning rates by this factor."""
    lr_power: Positive = 0.9
    """The exponent of --lr-schedule polynomial."""
