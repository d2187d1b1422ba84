"""examples/browser in headless Chromium. Only npm reaches out, for onnxruntime-web."""

import re
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from mattekd import cli
from mattekd.dataset.sources.synthetic import example_clip
from mattekd.model import load_network
from mattekd.storage.weights import write_weights
from tests.support.networks import calibrated
from tests.support.processes import ROOT
from tests.support.videos import write_video

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (shutil.which("chromium") and shutil.which("npm")), reason="needs Chromium and npm"
    ),
]
WIDTH, HEIGHT, FRAMES = 160, 96, 6
CLIP = example_clip((WIDTH, HEIGHT), 10)
OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
# The page leaves frames out, so this notes which ones it took, and what its canvas then showed.
RECORDER = f"""
window.taken = [], window.shown = [];
const {{ getImageData }} = OffscreenCanvasRenderingContext2D.prototype;
OffscreenCanvasRenderingContext2D.prototype.getImageData = function (...area) {{
  const image = getImageData.apply(this, area);
  if (taken.length < {FRAMES}) taken.push([...image.data]);
  return image;
}};
const {{ putImageData }} = CanvasRenderingContext2D.prototype;
CanvasRenderingContext2D.prototype.putImageData = function (image, x, y) {{
  putImageData.call(this, image, x, y);
  const {{ width, height }} = this.canvas;
  if (shown.length < {FRAMES}) shown.push([...this.getImageData(0, 0, width, height).data]);
}};
"""


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    for name in ("index.html", "package.json"):
        shutil.copy(ROOT / "examples/browser" / name, site)
    options = ["--no-audit", "--no-fund", "--ignore-scripts"]
    subprocess.run(["npm", "install", *options], cwd=site, check=True)
    handler = partial(SimpleHTTPRequestHandler, directory=site)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    from playwright.sync_api import sync_playwright

    camera = tmp_path_factory.mktemp("camera") / "camera.y4m"
    frames = (b"FRAME\n" + cv2.cvtColor(f, cv2.COLOR_RGB2YUV_I420).tobytes() for f in CLIP)
    camera.write_bytes(b"YUV4MPEG2 W%d H%d F10:1 Ip C420\n" % (WIDTH, HEIGHT) + b"".join(frames))
    fake = ["--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream"]
    flags = [*OFFLINE, *fake, f"--use-file-for-fake-video-capture={camera}"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture
def page(browser, address):
    page, requests = browser.new_page(), []
    page.set_default_timeout(180_000)
    page.on("request", lambda request: requests.append((request.method, request.url)))
    page.add_init_script(RECORDER)
    page.goto(address)
    yield page
    page.close()
    for method, url in requests:
        assert method == "GET"
        assert url.startswith((address, f"blob:{address}", "data:"))


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    torch.manual_seed(0)
    path = calibrated("mobilenetv3", tmp_path_factory.mktemp("weights"))
    network = load_network(path)
    network.frame_size = 96
    write_weights(path, network.state_dict())
    return path


def pictures(folder):
    return np.stack([np.asarray(Image.open(file), int) for file in sorted(folder.iterdir())])


@pytest.mark.parametrize(
    ("source", "flags"),
    [
        ("camera", ""),
        ("video", "--outputs alpha"),
        ("camera", f"--size {WIDTH} {HEIGHT} --precision fp16"),
    ],
)
def test_the_page_gives_the_matte_of_infer(page, weights, tmp_path, source, flags):
    model = tmp_path / "student.onnx"
    cli.main(["export", f"--checkpoint={weights}", f"--output={model}", *flags.split()])
    if source == "camera":
        # A camera is black at first, and on black this untrained network magnifies each rounding.
        page.click("#camera")
        page.wait_for_function("() => document.querySelector('video').currentTime > 1")
    page.set_input_files("#model", model)
    if source == "video":
        # So long that it does not begin again, which would clear the states.
        write_video(tmp_path / "clip.webm", [*CLIP] * 18, "libvpx-vp9", rate=1)
        page.set_input_files("#clip", tmp_path / "clip.webm")
    page.wait_for_function(f"() => shown.length == {FRAMES} || document.all.error.value")
    assert page.text_content("#error") == ""
    speed = page.text_content("#speed")
    assert re.fullmatch(rf"\d+\.\d frames a second at {WIDTH}×{HEIGHT}\.", speed)
    taken, shown = np.reshape(page.evaluate("[taken, shown]"), (2, FRAMES, HEIGHT, WIDTH, 4))

    (frames := tmp_path / "frames").mkdir()
    for number, frame in enumerate(taken[..., :3]):
        assert min(abs(frame - original).mean() for original in CLIP) < 8
        Image.fromarray(frame.astype(np.uint8)).save(frames / f"{number}.png")
    outputs = [f"--output-alpha={tmp_path}/pha", f"--output-composition={tmp_path}/com"]
    network = model if "fp16" in flags else weights  # The export's own rounding is not the page's.
    inputs = [f"--checkpoint={network}", f"--input-source={frames}", "--input-type=frames"]
    cli.main(["infer", *inputs, *outputs])
    expected = pictures(tmp_path / "pha")
    assert expected.std() > 10
    assert abs(shown[..., 3] - expected).max() <= 1
    # A canvas keeps colours multiplied by their alpha, which costs a rounding.
    colours = taken if "alpha" in flags else pictures(tmp_path / "com")
    assert (abs(shown - colours)[..., :3] * expected[..., None] / 255).max() <= 2


def test_the_page_explains_a_wrong_file(page, weights):
    page.set_input_files("#model", weights)
    page.wait_for_selector(f"#error:has-text('Cannot read {weights.name} as ONNX')")
    page.set_input_files("#clip", weights)
    page.wait_for_selector("#error:has-text('cannot play that video')")
