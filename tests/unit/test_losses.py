import math

import pytest
import torch

from mattekd import evaluation
from mattekd.train_loss import matting_loss, segmentation_loss
from tests.parity.seeded import seeded_frames


def clips(frames, height, width):
    names = (("a", 3), ("b", 1), ("c", 3), ("d", 1))
    return [seeded_frames(name, (1, frames, c, height, width), 0).float() for name, c in names]


def test_a_clip_of_one_frame_has_no_coherence_loss():
    loss = matting_loss(*clips(1, 32, 32))
    assert loss["pha_coherence"] == loss["fgr_coherence"] == 0
    assert loss["total"] == pytest.approx(loss["pha_l1"] + loss["pha_laplacian"] + loss["fgr_l1"])


def test_skipped_pyramid_levels_count_zero():
    small = clips(2, 17, 40)  # Levels of 16, 8 and 4 rows.
    three, five = (matting_loss(*small, lvl=lvl)["pha_laplacian"] for lvl in (3, 5))
    assert five == pytest.approx(three * 3 / 5)
    assert matting_loss(*small, lvl=2)["pha_laplacian"] * 2 < three * 3
    assert matting_loss(*clips(2, 3, 8))["pha_laplacian"] == 0


def test_the_foreground_counts_only_where_there_is_alpha():
    pha = torch.tensor([0, 0, 0, 0.1]).view(1, 1, 1, 2, 2)
    loss = matting_loss(torch.ones(1, 1, 3, 2, 2), pha, torch.zeros(1, 1, 3, 2, 2), pha)
    assert loss["total"] == loss["fgr_l1"] == 0.25


def test_segmentation_loss():
    logits = torch.tensor([0, math.log(3), math.log(3), -200]).view(1, 1, 1, 2, 2)
    truth = torch.tensor([1, 1, 0, 1]).view_as(logits)
    expected = (math.log(2) + math.log(4 / 3) + math.log(4) + 200) / 4
    assert segmentation_loss(logits, truth) == pytest.approx(expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_losses_at_1024_pixels_stay_close_to_fp32(dtype):
    exact = clips(2, 1024, 1024)
    rounded = [clip.to(dtype) for clip in exact]
    with torch.autocast("cpu", dtype):
        loss = matting_loss(*rounded) | {"seg": segmentation_loss(*rounded[1::2])}
    expected = matting_loss(*exact) | {"seg": segmentation_loss(*exact[1::2])}
    torch.testing.assert_close(loss, expected, rtol=2e-3, atol=0)


def test_shapes_that_would_broadcast_are_refused():
    fgr, pha, *_ = clips(2, 8, 8)
    with pytest.raises(ValueError, match="one shape"):
        matting_loss(fgr, pha, fgr, pha[:, :1])


def test_foreground_metrics_leave_out_frames_with_no_foreground():
    pha = torch.tensor([[0.01, 0], [0, 0]]).view(2, 1, 1, 2)
    pred = torch.tensor([[0.1, 1], [0.2, 1], [0.3, 1]]).view(3, 1, 2).expand(2, 3, 1, 2)
    mad, mse = (
        f(pred, torch.zeros_like(pred), pha) for f in (evaluation.fgr_mad, evaluation.fgr_mse)
    )
    assert (mad[0], mse[0]) == pytest.approx((200, 140 / 3))
    assert mad[1].isnan()
    assert mse[1].isnan()


def test_dtssd_is_zero_for_the_first_frame_and_for_a_steady_error():
    true = torch.rand(3, 1, 4, 4)
    pred = true + torch.tensor([0.1, 0.1, 0.3]).view(3, 1, 1, 1)
    assert evaluation.pha_dtssd(pred, true).tolist() == pytest.approx([0, 0, 20], abs=1e-4)


def test_connectivity_prefers_the_first_of_equal_regions():
    true = torch.tensor([1, 0, 1.0]).view(1, 1, 1, 3)
    pred = torch.tensor([1, 0, 0.6]).view(1, 1, 1, 3)
    # The last pixel is cut off from the start, so its level is 0 and its error 1 − 0.6.
    assert evaluation.pha_conn(pred, true).item() == pytest.approx(0.4 / 1000)
    assert evaluation.pha_grad(torch.ones_like(true), torch.zeros_like(true)).item() == 0
