"""The flags of `mattekd distill`."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from mattekd.config.sections import Section
from mattekd.config.values import File, Folder
from mattekd.errors import MattekdError


class DistillOptions(Section):
    """Make a faster network from a teacher and footage that has no labels."""

    teacher: File
    """The weights of the float network that the student is made from."""
    footage: Folder
    """Videos and photographs of people, like those that the student will see."""
    backgrounds: Folder | None = None
    """Pictures and videos that show nobody, to paste the people on. By default they are pasted on
    other footage."""
    speedup: Annotated[float, Field(gt=1, le=10**9)] = 6
    """The student is this many times as fast as the teacher, in ONNX Runtime on one thread of this
    machine."""
    megabytes: Annotated[float, Field(gt=0, le=10**9)] | None = None
    """student.onnx takes at most this many million bytes. For that, the student is narrowed and
    trained with rounded weights."""
    precision: Literal["fp32", "int8", "1bit"] = "fp32"
    """With int8, the student trains with 8-bit roundings, and student.onnx is an 8-bit file.
    --speedup still counts the float file's time. With 1bit, the student is a binary network in
    student.bits, and may be faster than --speedup."""
    minutes: Annotated[float, Field(gt=0, le=60 * 24 * 30)] = 60
    """The whole job takes about this long. Run it again with more to train on."""
    output: Folder = Path("student")
    """The student, its report and its recipe are written here."""
    labels: Folder | None = None
    """Keep the teacher's mattes here, where other runs can reuse them. By default they are kept
    inside --output."""
    seed: Annotated[int, Field(ge=0)] = 0
    """The seed of the training samples."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.megabytes and self.precision != "fp32":
            raise MattekdError("--megabytes chooses each layer's bits, so leave out --precision.")
        if not self.teacher.exists():
            raise MattekdError(f"--teacher: {self.teacher} does not exist.")
        for flag, folder in (("--footage", self.footage), ("--backgrounds", self.backgrounds)):
            if folder is not None and not folder.is_dir():
                raise MattekdError(f"{flag}: {folder} is not a folder.")

    @property
    def is_binary(self) -> bool:
        return self.precision == "1bit"
