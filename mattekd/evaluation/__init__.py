"""The matting benchmark's metrics."""

from mattekd.evaluation.metrics import fgr_mad, fgr_mse, pha_dtssd, pha_mad, pha_mse
from mattekd.evaluation.perceptual import pha_conn, pha_grad

__all__ = ["fgr_mad", "fgr_mse", "pha_conn", "pha_dtssd", "pha_grad", "pha_mad", "pha_mse"]
