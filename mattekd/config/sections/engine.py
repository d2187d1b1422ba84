from mattekd.config.sections import Section
from mattekd.config.values import Few, JsonPath


class EngineSettings(Section):
    """Batches and DeepSpeed"""

    batch_size_per_gpu: Few | None = None
    """The number of clips in each rank's batch. By default it is the DeepSpeed JSON's, or 1."""
    gradient_accumulation_steps: Few | None = None
    """The number of batches that make one step. By default it is the DeepSpeed JSON's, or 1."""
    deepspeed_config: JsonPath | None = None
    """A DeepSpeed JSON file, which sets the precision, the ZeRO stage and gradient clipping, and
    may set the optimizer, the rates and a scheduler. Without one, training is in fp16 on a GPU and
    in fp32 on a CPU."""
    teacher_deepspeed_config: JsonPath | None = None
    """A DeepSpeed JSON file for the teachers. By default they run in the student's precision."""
    disable_mixed_precision: bool = False
    """Train in fp32, whatever the DeepSpeed JSON says."""
    compile: bool = False
    """Run the student, the teachers and the distillation terms through torch's compiler, which is
    meant for long runs on GPUs. The first step at each shape of crop then takes minutes."""
