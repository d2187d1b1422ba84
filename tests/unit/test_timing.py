import itertools

import pytest
import torch

from mattekd.export import timing
from mattekd.inference.in_torch import TorchPredictor, load_for_use
from mattekd.inference.predictors import Predictor


def test_a_network_traced_in_memory_mattes_as_torch_does(teacher):
    network, src = load_for_use(teacher), torch.rand(2, 3, 64, 96)
    traced = timing.onnx_predictor(network)
    expected = TorchPredictor(network, torch.device("cpu"))(src, 0.5)[1]
    assert (traced(src, 0.5)[1] - expected).abs().max() < 1e-3


def test_times_keep_their_proportion_while_the_machines_speed_swings(monkeypatch):
    # Three times as slow from the middle of the third round of five on.
    slowness = itertools.chain([1] * 10, itertools.repeat(3))

    class Costly(Predictor):
        clock = 0

        def reset(self):
            pass

        begin = None

        def matte(self, src, ratio):
            self.clock += ratio * next(slowness)

    predictor = Costly()
    monkeypatch.setattr(timing.time, "thread_time", lambda: predictor.clock)
    slow, fast = timing.frame_times([(predictor, 1), (predictor, 0.25)], (32, 32), rounds=5)
    assert slow / fast == pytest.approx(4)


def test_a_frames_time_is_that_of_a_second_frame_in_milliseconds(monkeypatch):
    class SlowToStart(Predictor):
        clock, seconds = 0, 5

        def reset(self):
            self.seconds = 5

        begin = None

        def matte(self, src, ratio):
            self.clock, self.seconds = self.clock + self.seconds, 0.002

    predictor = SlowToStart()
    monkeypatch.setattr(timing.time, "thread_time", lambda: predictor.clock)
    assert timing.frame_times([(predictor, None)], (32, 32)) == pytest.approx([2])
    assert predictor.seconds == 5  # Whoever uses it next begins a new clip.
