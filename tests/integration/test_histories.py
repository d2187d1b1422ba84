"""Random histories of one folder: training, stops, kills, changed inputs and cleaning up."""

import itertools
import json
import os
import random
import re
import shutil
import signal
from contextlib import ExitStack
from unittest import mock

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from mattekd import MattekdError
from mattekd.config.flags import parse_flags
from mattekd.dataset.sets.matting import MattingSet
from mattekd.model import MattingNetwork
from mattekd.storage import atomic
from mattekd.storage.checkpoint import checkpoints_in
from mattekd.storage.digests import digest_of_weights
from mattekd.storage.runs import newest_weights, read_record
from mattekd.storage.weights import read_weights, write_weights
from mattekd.training import command, inputs
from mattekd.training.job import build_job
from mattekd.training.passes.sets import split_behind
from mattekd.training.validation import validate
from tests.support import tiny
from tests.support.processes import Ranks, tiny_flags
from tests.support.runs import run_here


def noting_samples(journal):
    """Write down each picture that is loaded, and what for."""
    load = MattingSet.load

    def noted(samples, index, *more, **named):
        with journal.open("a") as file:
            file.write(json.dumps([samples._still.varies_speed, samples.describe(index)]) + "\n")
        return load(samples, index, *more, **named)

    return mock.patch.object(MattingSet, "load", noted)


def train_until_killed(flags, journal, writes):
    """Die just before so many files have taken their places."""
    count, replace = itertools.count(1), atomic._replace

    def dying(*paths):
        if next(count) == writes:
            os.kill(os.getpid(), signal.SIGKILL)
        replace(*paths)

    with noting_samples(journal), mock.patch.object(atomic, "_replace", dying):
        command.main(flags)


def digest(path):
    return digest_of_weights(read_weights(path))


class History:
    def __init__(self, root, data, cluster, seed):
        self.root, self.data, self.cluster, self.rng = root, data, cluster, random.Random(seed)
        self.folder, self.journal = root / "ckpt", root / "journal"
        self.asked = {"max_steps": 3, "learning_rate_decoder": 1e-2, "distill_weight": 1.0}
        self.pictures, self.teacher = 0, None
        self.makers, self.scores, self.teachers = {}, {}, {}
        self.finished, self.best, self.trained, self.validated = None, None, set(), set()
        for _ in range(6):
            self.add_picture()
        self.change_teacher()

    def add_picture(self):
        pixels = np.random.default_rng(self.pictures).integers(0, 256, (8, 8, 4), np.uint8)
        (self.root / "people").mkdir(exist_ok=True)
        picture = Image.fromarray(pixels).resize((64, 64))
        picture.save(self.root / f"people/{self.rng.random():.6f}.png")
        self.pictures += 1

    def change_teacher(self):
        self.teacher = self.rng.randrange(10**6)
        torch.manual_seed(self.teacher)
        write_weights(self.root / "teacher.pth", MattingNetwork("tiny").state_dict())

    def change_setting(self):
        self.asked[self.rng.choice(["learning_rate_decoder", "distill_weight"])] *= 2

    def ask_for_more(self):
        self.asked["max_steps"] += 3

    def delete_checkpoints(self):
        saved = checkpoints_in(self.folder)
        for checkpoint in self.rng.choice([saved, saved[-1:]]):
            shutil.rmtree(checkpoint)

    def flags(self, **more):
        settings = {
            "plugin": tiny.__file__,
            "model_variant": "tiny",
            "passes": "matting",
            "dataset": "imagematte",
            "imagematte_dir": self.root / "people",
            "seq_length_lr": 1,
            "bn_momentum": 1,
            "disable_validation": False,
            "validation_interval": 1,
            "checkpoint_save_interval": 2,
            "distill": True,
            "distill_terms": "{l2: {taps: [f4]}}",
            "teacher_checkpoint": self.root / "teacher.pth",
            "resume": "auto",
        }
        return tiny_flags(self.data, self.root, **settings | self.asked | more)

    def begin(self):
        """A run with nothing to carry on from is a new one, and chooses what to hold out."""
        if not checkpoints_in(self.folder) and not read_record(self.folder / "run.json"):
            self.trained, self.validated = set(), set()

    def train(self, stop_at=None):
        self.begin()
        try:
            with noting_samples(self.journal):
                flags = self.flags(accept_changes=self.rng.random() < 0.6)
                result = run_here(self.cluster, flags, stop_at)
        except MattekdError as error:
            result = str(error)
        self.check()
        if isinstance(result, str):
            assert re.fullmatch(".*(with --accept-changes|as --checkpoint).*", result)
            return
        recorded = yaml.safe_load((self.root / "log/settings.yaml").read_text())
        self.check_record(digest(result.weights), recorded)
        if result.finished:
            self.finished = digest(result.weights), result.step
        if best := result.best_weights.get("valid_pha_mad"):
            assert result.best_scores["valid_pha_mad"] == pytest.approx(self.score(best))

    def stop(self):
        self.train(stop_at=self.rng.randrange(self.asked["max_steps"]))

    def kill(self):
        self.begin()
        flags, writes = self.flags(accept_changes=True), self.rng.randrange(1, 16)
        job = Ranks(train_until_killed, flags, self.journal, writes)
        assert job.wait(0) in (0, -signal.SIGKILL) or "checkpoints are gone" in job.fail()
        self.check()

    def score(self, file):
        """Score a file afresh, on what the folder's run holds out."""
        if (key := (digest(file), *self.validated)) not in self.scores:
            split = split_behind(self.folder)
            with (
                ExitStack() as cleanup,
                mock.patch.object(inputs, "split_behind", return_value=split),
            ):
                settings = parse_flags(self.flags(checkpoint=file, resume=None))[None]
                job = build_job(settings, self.cluster, None, cleanup)
                self.scores[key] = validate(job, lambda: False).scores["valid_pha_mad"]
        return self.scores[key]

    def check_record(self, weights, recorded):
        asked, _ = self.makers[weights]
        assert all(recorded[name] == asked[name] for name in asked if name != "max_steps")

    def check(self):
        present = {digest(file): file for file in self.folder.rglob("*.pth")}
        for weights in [*present, *map(digest, checkpoints_in(self.folder))]:
            self.makers.setdefault(weights, (dict(self.asked), self.teacher))
        if self.finished and self.finished[1] >= self.asked["max_steps"]:
            assert present[self.finished[0]].parent == self.folder

        for line in self.journal.read_text().splitlines() if self.journal.exists() else ():
            training, name = json.loads(line)
            (self.trained if training else self.validated).add(name)
        self.journal.unlink(missing_ok=True)
        assert not self.trained & self.validated

        if (best := self.folder / "best-mad.pth").exists():
            if self.best is not None and digest(self.best) not in present:
                assert self.score(best) < self.score(self.best)
            self.best = shutil.copy(best, self.folder.with_name("best-so-far.pth"))
        if checkpoints_in(self.folder):
            state, weights = newest_weights(self.folder).state, digest(self.folder)
            self.check_record(weights, state["settings"])
            checksum = state["made_from"]["the teacher 'matting'"]["checksum"]
            assert (
                self.teachers.setdefault(checksum, self.makers[weights][1])
                == self.makers[weights][1]
            )


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 11))]
)
def test_no_history_loses_weights_leaks_or_misstates_its_settings(data, cluster, tmp_path, seed):
    history = History(tmp_path, data, cluster, seed)
    changes = [history.add_picture, history.change_teacher, history.change_setting]
    changes += [history.delete_checkpoints, history.ask_for_more, history.ask_for_more]
    for _ in range(7):
        history.rng.choice([history.train, history.train, history.stop, history.kill])()
        history.rng.choice(changes)()
    history.train()
    assert history.makers
