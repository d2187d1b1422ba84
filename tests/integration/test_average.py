"""--ema-decay and --optimizer through the commands."""

import pytest

from mattekd import MattekdError
from mattekd.cli import main
from mattekd.config.flags import parse_flags
from mattekd.model.description import description_of
from mattekd.storage.weights import read_weights
from mattekd.training.checkpoints.resume import find_resumed
from mattekd.training.validation import validate
from tests.support.jobs import assert_same_training, changed, latest, section
from tests.support.processes import metrics, train


@pytest.mark.tiny
def test_the_average_is_validated_saved_converted_and_resumed(flags, make_job, cluster, tmp_path):
    settings = {"optimizer": "muon", "lr": 1e-3, "ema_decay": 0.9, "passes": "matting"}
    settings |= {"resume": "auto", "disable_validation": False}
    for run, steps in (("whole", 2), ("parts", 1), ("parts", 2)):
        train(flags(run, max_steps=steps, **settings)).succeed()
    run = tmp_path / "whole"
    assert_same_training(run, tmp_path / "parts")

    average, prefix = latest(run).weights, "trained/network."
    trained = {k.removeprefix(prefix): v for k, v in section(latest(run).optimizer, prefix).items()}
    assert {"aspp.aspp1.0.weight", "aspp.aspp1.1.running_mean"} <= changed(average, trained)
    main(["convert", str(run / "ckpt"), str(tmp_path / "student.pth")])
    for file in ("student.pth", "whole/ckpt/epoch-0.pth", "whole/ckpt/best-mad.pth"):
        assert not changed(average, read_weights(tmp_path / file))
    job = make_job(checkpoint=tmp_path / "student.pth", passes="matting", disable_validation=False)
    scores = validate(job, interrupted=lambda: False).scores
    assert metrics(run)[-1]["valid_loss"] == pytest.approx(scores["valid_loss"], rel=1e-6)

    with pytest.raises(MattekdError, match="was trained with --optimizer muon"):
        find_resumed(parse_flags(flags("whole", resume="auto"))[None], cluster)


@pytest.mark.tiny
def test_a_frame_size_that_changes_on_resuming_reaches_the_weights(flags, tmp_path):
    settings = {"ema_decay": 0.9, "passes": "matting", "resume": "auto"}
    for steps, side in ((1, 32), (2, 48), (3, 100)):  # The last makes the description longer.
        train(flags("run", max_steps=steps, frame_size=side, **settings)).succeed()
        assert description_of(latest(tmp_path / "run").weights).frame_size == side
