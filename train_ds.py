"""Train a matting network, and distil a teacher into it.

    deepspeed train_ds.py --deepspeed_config ds_configs/fp16_zero2_clip.json --prefix DATA \\
        --model-variant bimobilenet --distill

The loop (mattekd/training/trainer.py) loads, logs, saves and validates. For the rest it calls the
two functions below. The hooks and the layer-wise loss are in distill/distiller.py.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # Nothing here may load torch, so that --help answers at once.
    from collections.abc import Mapping

    from torch import Tensor

    from mattekd.config.ds_config import EngineConfig
    from mattekd.dataset.loader import Batch
    from mattekd.engine import Engine
    from mattekd.model.parts import Tappable
    from mattekd.training.passes import Pass
    from mattekd.training.tasks.base import Losses, StepInfo, Task
    from mattekd.training.teachers import Teachers


def build_engines(
    task: Task,
    teachers: Mapping[str, Tappable],
    config: EngineConfig,
    teacher_config: EngineConfig,
    optimizer_state: Mapping[str, Tensor],
) -> tuple[Engine, dict[str, Any]]:
    """Call `deepspeed.initialize` for the student, and for each teacher.

    `config` is the JSON of --deepspeed_config. `teacher_config` is that of
    --teacher-deepspeed-config, or else just the student's precision.
    """
    from mattekd.distill.teachers.frozen import Teacher
    from mattekd.distill.teachers.opaque import OpaqueTeacher
    from mattekd.engine import Engine, frozen_engine

    frozen = {}
    for name, network in teachers.items():
        teacher = Teacher(network, task.settings.teacher_size)  # In eval mode, without gradients.
        if isinstance(network, OpaqueTeacher):  # An ONNX file or a plugin keeps its own precision.
            frozen[name] = teacher.to(network.device)
        else:
            frozen[name] = frozen_engine(teacher, teacher_config)

    # The task holds all that learns: the student network, and the distiller's adapters.
    groups = task.parameter_groups()
    student = Engine(task, groups, config, optimizer_state, task.settings.ema_decay)
    return student, frozen


def training_step(
    student: Engine, teachers: Teachers, current: Pass, batch: Batch, info: StepInfo
) -> Losses:
    """Return the loss of one batch, on which the loop then calls the engine's backward and step."""
    task: Any = student.module
    distiller, src = task.distiller, current.source(batch)  # Clips (B, T, 3, H, W).

    def run_student() -> tuple[Any, Tensor]:
        failed = teachers.failures.of_any_teacher()  # A teacher's NaN costs only its own clip.
        outputs = task.run(current, src, info.states, failed)
        return outputs, distiller.loss(info.share, matte=current.matte(batch), failed=failed)

    # In this block, hooks keep the outputs of the layers that are paired in this pass.
    with distiller.watching(task.links_in(current.name), clips=src.shape[:2]):
        teachers.teach(distiller.teacher_readers, src, current.call, info.states)
        # Inside the engine, so that the adapters too get its precision and its ZeRO stage.
        (prediction, side_outputs), distill_loss = student(run_student)
        views = task.views(current, info)  # For the logs, before the layers' outputs are freed.

    # `matting_loss` or `segmentation_loss` of train_loss.py, as the pass has mattes or masks.
    terms = current.loss(prediction, batch, task.hard_share(info))
    terms |= {name: current.loss(side, batch)["total"] for name, side in side_outputs.items()}
    task_loss = sum(w * terms[name] for name, w in task.loss_weights.items() if name in terms)

    loss = task_loss + task.settings.distill_weight * distill_loss
    terms["distill"] = distill_loss
    return task.report(teachers, current, batch, info, prediction, views, terms, task_loss, loss)


if __name__ == "__main__":
    from mattekd.training.command import main

    # The loop imports this name. So it calls the functions above even in an edited copy.
    sys.modules["mattekd.train_ds"] = sys.modules[__name__]
    main()
