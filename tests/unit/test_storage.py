import hashlib
import http.server
import json
import threading
from functools import partial

import pytest
import torch
import torchvision

from mattekd import MattekdError, cli
from mattekd.model import MattingNetwork, load_network
from mattekd.model.pretrained import IMAGENET, RVM_MOBILENETV3
from mattekd.storage.checkpoint import (
    FORMAT_VERSION,
    Checkpoint,
    newest_checkpoint,
    write_checkpoint,
)
from mattekd.storage.download import Download
from mattekd.storage.weights import (
    read_adapters,
    read_weights,
    write_beside,
    write_weights,
    write_with_adapters,
)
from mattekd.training.setup.networks import split_weights
from tests.support.jobs import changed
from tests.support.processes import Ranks

WEIGHTS = {"a": torch.arange(4.0)}


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A folder that is served on loopback, with the paths that were asked for."""
    folder, asked = tmp_path / "mirror", []
    folder.mkdir()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        variables = {
            "MATTEKD_DOWNLOAD_MIRROR": f"http://127.0.0.1:{server.server_port}",
            "TORCH_HOME": str(tmp_path / "cache"),
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield folder, asked, lambda _rank: variables
        server.shutdown()


@pytest.mark.parametrize("name", ["w.pth", "w.safetensors"])
def test_weights_read_back(tmp_path, name):
    write_weights(tmp_path / name, WEIGHTS)
    assert not changed(read_weights(tmp_path / name), WEIGHTS)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    for length in (0, 5, 20, (tmp_path / name).stat().st_size - 9):
        (tmp_path / "cut").write_bytes((tmp_path / name).read_bytes()[:length])
        with pytest.raises(MattekdError, match="damaged"):
            read_weights(tmp_path / "cut")


def test_a_flipped_bit_or_a_nan_is_refused(tmp_path):
    path, values = tmp_path / "w.pth", torch.arange(64.0)
    write_weights(path, {"a": values})
    whole = path.read_bytes()
    for offset in range(0, 256, 17):
        spoilt = bytearray(whole)
        spoilt[whole.index(values.numpy().tobytes()) + offset] ^= 1
        path.write_bytes(spoilt)
        with pytest.raises(MattekdError, match="is damaged"):
            read_weights(path)
    for name, value in (("w.pth", torch.nan), ("w.safetensors", -torch.inf)):
        write_weights(tmp_path / name, WEIGHTS | {"b": torch.tensor([0, value])})
        with pytest.raises(MattekdError, match=r"NaN or infinite values, in b\."):
            read_weights(tmp_path / name)


@pytest.mark.parametrize("wrapper", [None, "module", "model", "state_dict", "model_state_dict"])
def test_weights_load_as_other_trainers_save_them(tmp_path, wrapper):
    for key in ("module.x.a", "model.x.a", "_orig_mod.module.x.a", "x._orig_mod.a"):
        content = {key: WEIGHTS["a"]}
        torch.save({wrapper: content, "epoch": 3} if wrapper else content, tmp_path / "w.pth")
        assert not changed(read_weights(tmp_path / "w.pth"), {"x.a": WEIGHTS["a"]})


def test_convert_refuses_a_codebook_run_and_its_own_input(tmp_path):
    unused = MattingNetwork("mobilenetv3_small").state_dict()  # As the release stored it.
    state, moments = (
        {"settings": {"passes": ["codebook"]}},
        {"step/codebook.vectors": torch.ones(1)},
    )
    for step, weights in enumerate(({}, unused)):
        write_checkpoint(tmp_path, step, Checkpoint(weights, WEIGHTS, moments, state))
        with pytest.raises(SystemExit, match="--passes codebook, and holds no network"):
            cli.main(["convert", str(tmp_path), str(tmp_path / "w.pth")])
    write_weights(tmp_path / "w.pth", unused)
    with pytest.raises(SystemExit, match="is an input"):
        cli.main(["convert", *[str(tmp_path / "w.pth")] * 2])


def test_adapters_go_only_with_their_own_weights_and_teacher(tmp_path):
    def convert(source, output):
        cli.main(["convert", str(tmp_path / source), str(tmp_path / output)])
        return read_adapters(tmp_path / output)

    old, new = (MattingNetwork("bimobilenet_small").state_dict() for _ in range(2))
    adapters = {
        "distiller.a": torch.ones(2),
        "kept.f1": torch.arange(2),
        "auxiliary.a": torch.ones(1),
    }
    state = {"made_from": {"the teacher 'matting'": {"checksum": "1"}}}
    write_with_adapters(tmp_path / "old.pth", Checkpoint(old, adapters, {}, state))
    write_checkpoint(tmp_path / "run", 1, Checkpoint(old, adapters, {}, state))
    write_weights(tmp_path / "new.pth", new)
    for source in ("old.pth", "run"):
        assert not changed(read_adapters(tmp_path / source, ["1"]), adapters)
        assert list(read_adapters(tmp_path / source, ["2"])) == ["auxiliary.a"]
    assert not changed(convert("old.pth", "old.safetensors"), adapters)
    assert convert("new.pth", "old.pth") == {}

    write_beside(tmp_path / "old.adapters.safetensors", adapters)  # Version 1 names no weights.
    assert not changed(convert("old.safetensors", "old.pth"), adapters)
    with pytest.raises(SystemExit, match="does not say which weights it belongs to"):
        convert("new.pth", "old.pth")


def test_loading_weights_runs_no_code(tmp_path):
    torch.save({"a": Touch(tmp_path / "ran")}, tmp_path / "evil.pth")
    with pytest.raises(MattekdError, match="could run code"):
        read_weights(tmp_path / "evil.pth")
    assert not (tmp_path / "ran").exists()


def test_keys_that_do_not_fit_are_listed(tmp_path):
    weights = MattingNetwork().state_dict() | {"extra": torch.ones(1)}
    weights["project_seg.conv.bias"] = torch.ones(2)
    del weights["aspp.aspp1.0.weight"]
    write_weights(tmp_path / "w.pth", weights)
    message = r"Missing: aspp.aspp1.0.weight. Unexpected: extra. .*conv.bias \(2,\) for \(1,\)"
    with pytest.raises(MattekdError, match=message):
        load_network(tmp_path / "w.pth")
    write_weights(tmp_path / "w.pth", WEIGHTS)
    with pytest.raises(MattekdError, match="none of the networks"):
        load_network(tmp_path / "w.pth")


def test_any_damage_to_the_newest_checkpoint_falls_back_to_the_one_before(tmp_path):
    for step in (9, 10):
        newest = write_checkpoint(
            tmp_path, step, Checkpoint(WEIGHTS, WEIGHTS, WEIGHTS, {"at": step})
        )
    for file in newest.iterdir():
        whole = file.read_bytes()
        assert newest_checkpoint(tmp_path)[1].state == {"at": 10}
        flipped = whole.replace(b": 10", b": 11") if file.suffix == ".json" else whole[:-1] + b"!"
        for spoilt in (b"", whole[:-3], flipped):
            file.write_bytes(spoilt)
            assert newest_checkpoint(tmp_path)[1].state == {"at": 9}
        file.unlink()
        assert newest_checkpoint(tmp_path)[1].state == {"at": 9}
        with pytest.raises(MattekdError, match=f"is damaged: {file.name}"):
            newest_checkpoint(newest)
        file.write_bytes(whole)


def test_a_newer_format_is_not_mistaken_for_damage(tmp_path):
    for step in (1, 2):
        newest = write_checkpoint(tmp_path, step, Checkpoint(WEIGHTS, {}, {}, {}))
    (newest / "checkpoint.json").write_text(json.dumps({"version": FORMAT_VERSION + 1}))
    with pytest.raises(MattekdError, match="Upgrade mattekd"):
        newest_checkpoint(tmp_path)


def test_a_download_is_checked_and_cached(mirror):
    folder, asked, _ = mirror
    download = partial(Download, "https://example.invalid/w.pth")
    with pytest.raises(MattekdError, match="404"):
        download("0000").fetch()
    write_weights(folder / "w.pth", WEIGHTS)
    with pytest.raises(MattekdError, match="checksum"):
        download("0000").fetch()
    assert not download("0000").path.exists()
    checksum = hashlib.sha256((folder / "w.pth").read_bytes()).hexdigest()[:8]
    for _ in range(2):
        assert not changed(read_weights(download(checksum).fetch()), WEIGHTS)
    assert len(asked) == 3


def trusting_the_mirror(folder, arguments):
    """Run a command with the default teacher's checksum set to that of the mirror's file."""
    checksum = hashlib.sha256((folder / "rvm_mobilenetv3.pth").read_bytes()).hexdigest()
    vars(RVM_MOBILENETV3)["sha256_prefix"] = checksum
    cli.main(arguments)


@pytest.mark.tiny
def test_distill_alone_downloads_the_teacher_once_a_node(mirror, flags, teacher):
    folder, asked, environment = mirror
    (folder / "rvm_mobilenetv3.pth").symlink_to(teacher)
    settings = flags(distill=True, max_steps=1, checkpoint=teacher, backbone_weights=None)
    job = Ranks(trusting_the_mirror, folder, ["train", *settings], ranks=2, environment=environment)
    assert "GPL-3.0" in job.succeed()
    assert asked == ["/rvm_mobilenetv3.pth"]  # And no backbone, with --checkpoint.


def test_fetch_fills_the_cache_with_the_published_teacher_only(mirror, teacher):
    folder, _, environment = mirror
    (folder / "rvm_mobilenetv3.pth").symlink_to(teacher)
    with pytest.raises(SystemExit, match="does not match its checksum"):
        cli.main(["fetch", "teacher"])
    Ranks(trusting_the_mirror, folder, ["fetch", "teacher"], environment=environment).succeed()
    assert load_network(RVM_MOBILENETV3.path).variant == "mobilenetv3"


def test_a_float_backbone_starts_from_the_cached_imagenet_weights(mirror, make_job):
    names = {"mobilenetv3": "mobilenet_v3_large", "mobilenetv3_small": "mobilenet_v3_small"}
    for variant, published in (names | {"resnet50": "resnet50"}).items():
        assert (
            IMAGENET[variant].url
            == torchvision.models.get_model_weights(published).IMAGENET1K_V1.url
        )
    with pytest.raises(MattekdError, match=r"Cannot download .* --backbone-weights none"):
        make_job(backbone_weights=None)
    classifier = torchvision.models.mobilenet_v3_large().state_dict()
    write_weights(IMAGENET["mobilenetv3"].path, classifier)
    weights, _ = split_weights(make_job(backbone_weights=None).learner.engine.weights())
    assert torch.equal(weights["backbone.features.16.0.weight"], classifier["features.16.0.weight"])
