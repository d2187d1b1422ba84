from pathlib import Path
from typing import Annotated

from pydantic import Field

from mattekd.config.sections import Section
from mattekd.config.values import Few, Positive, UserPath


class CodebookSettings(Section):
    """The concept codebook, which --passes codebook trains"""

    codebook: UserPath = Path("codebook.npy")
    """The file to write the codebook to. If it exists already, nothing is trained."""
    codebook_size: Annotated[int, Field(ge=2, le=1_000_000)] = 2048
    """The number of vectors in the codebook."""
    codebook_tap: str = "f4"
    """The teacher's layer whose features the codebook clusters, as `mattekd taps` names it."""
    codebook_cell: Few = 4
    """The teacher's feature map is cut into squares with sides of this length, and the codebook
    learns from one vector in each."""
    learning_rate_codebook: Positive = 1e-3
    """The learning rate of the codebook. It is multiplied by the number of ranks."""
