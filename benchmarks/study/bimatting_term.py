"""BiMatting's own distillation term, as a plugin."""

from torch import Tensor

from mattekd.distill.terms import Term, register_term


@register_term("norm")
class Norm(Term):
    """The L2 norm of the whole difference, with no normalisation."""

    def error(self, student: Tensor, teacher: Tensor) -> Tensor:
        return (student - teacher).norm()
