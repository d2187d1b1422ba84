"""What a matte means is decided for its set, and no single pixel changes it."""

import logging

import numpy as np
import pytest
from PIL import Image

from mattekd import MattekdError
from mattekd.dataset.sampling import seeded
from mattekd.dataset.sources.foregrounds import find_foregrounds
from mattekd.media.images import read_image
from mattekd.media.mattes import MatteReader
from tests.support.videos import write_video

MATTE = np.zeros((32, 48, 1), np.uint8)
MATTE[8:, 10:30] = 255
SOLID = np.full_like(MATTE, 255)
PHOTO = seeded(0).integers(0, 256, (32, 48, 3), np.uint8)

FORMS = {
    "grey": MATTE,
    "0 and 1": MATTE // 255,
    "16 bits": MATTE.astype(np.uint16) * 257,
    "8 bits in 16": MATTE.astype(np.uint16),
    "0 and 1 in 16": MATTE.astype(np.uint16) // 255,
    "floats": MATTE / np.float32(255),
    "opaque RGBA": np.dstack([MATTE] * 3 + [SOLID]),
    "black with alpha": np.dstack([0 * MATTE] * 3 + [MATTE]),
    "cut-out": np.dstack([PHOTO, MATTE]),
    "grey cut-out": np.dstack([PHOTO[..., :1]] * 3 + [MATTE]),
}


@pytest.fixture
def notices(caplog):
    logger = logging.getLogger("mattekd.media.mattes")
    logger.addHandler(caplog.handler)
    yield lambda: list(dict.fromkeys(caplog.messages))
    logger.removeHandler(caplog.handler)


@pytest.mark.parametrize("form", FORMS)
def test_one_pixel_changes_one_pixel_at_most(form, notices):
    rng = seeded(form)
    for _ in range(30):
        pixels = FORMS[form].copy()
        top = 65535 if pixels.dtype == np.uint16 else 255
        pixels[rng.integers(32), rng.integers(48), -1] = rng.choice([0, 1, 2, 3, 254, top])
        for others in ([], [FORMS[form]] * 3):
            assert (MatteReader([pixels, *others])(pixels, "a") != MATTE).sum() <= 1
    assert not notices()


def test_a_faint_frame_stays_faint_among_full_ones_and_is_named(notices):
    faint = MATTE // 255
    assert (MatteReader([MATTE, faint, MATTE])(faint, "7.png") == faint).all()
    assert "7.png is read as nearly empty" in notices()[0]


def test_a_frame_that_the_person_fills_follows_its_set():
    filled, empty = np.dstack([PHOTO, SOLID]), np.dstack([0 * PHOTO, SOLID])
    assert MatteReader([FORMS["cut-out"]])(filled, "a").min() == 255
    assert MatteReader([FORMS["black with alpha"]])(empty, "a").min() == 255
    assert MatteReader([FORMS["opaque RGBA"]])(empty, "a").max() == 0


def test_two_mattes_in_one_file_get_a_notice(tmp_path, notices):
    border = SOLID.copy()
    border[:, :6] = 0
    Image.fromarray(np.dstack([MATTE] * 3 + [border])).save(tmp_path / "key.png")
    assert (read_image(tmp_path / "key.png", "matte") == border).all()
    assert "key.png has one matte in its grey levels and another" in notices()[0]


def test_numbered_objects_survive_a_bright_pixel():
    objects = MATTE // 17
    objects[8, 10] = 255
    assert (MatteReader([objects], numbered=True)(objects, "a") == MATTE).all()


def test_a_coloured_pixel_leaves_a_matte_grey():
    pixels = np.dstack([MATTE] * 3)
    pixels[0, 0] = 255, 0, 0
    assert (MatteReader([pixels])(pixels, "a") != MATTE).sum() == 1


def test_a_video_in_colour_is_no_matte(tmp_path):
    write_video(tmp_path / "fgr/a.mp4", [np.dstack([MATTE] * 3)])
    write_video(tmp_path / "pha/a.mp4", [PHOTO])
    _, matte = find_foregrounds(tmp_path, stills=False).open(0, np.arange(1))
    with pytest.raises(MattekdError, match="a matte must be grey"):
        matte.decode(matte.frames[0], 1)
