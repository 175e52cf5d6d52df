import gzip
import re
import runpy
import struct
import sys

import pytest
import torch
from support import ROOT, run_command, torchrun

LANGUAGE_MODEL = ROOT / "examples" / "train_language_model.py"
FINETUNE = ROOT / "examples" / "finetune.py"
MNIST = ROOT / "examples" / "train_mnist.py"


def test_the_language_model_follows_the_cpus_losses():
    outputs = {
        device: torchrun(
            2,
            LANGUAGE_MODEL,
            "--steps=20",
            "--batch=2",
            f"--device={device}",
            environment={"GLOO_SOCKET_IFNAME": "lo"},
        ).stdout
        for device in ("xla", "cpu")
    }
    losses = {
        d: [float(x) for x in re.findall(r"loss:? (\d\.\d+)", out)] for d, out in outputs.items()
    }
    assert len(losses["cpu"]) == 11
    assert losses["cpu"][-1] < losses["cpu"][0] - 1
    assert losses["xla"] == pytest.approx(losses["cpu"], abs=2e-3)
    assert re.search(r"programs: \d\nbytes donated: [1-9]", outputs["xla"])


def test_the_language_model_refuses_a_text_that_is_too_short(tmp_path):
    (tmp_path / "short.txt").write_text("too short")
    done = run_command(
        [sys.executable, LANGUAGE_MODEL, "--text", tmp_path / "short.txt"], check=False
    )
    assert "has 9 bytes of text" in done.stderr


FRENCH = (
    "Le garçon a déjà préparé le café, et sa mère est très contente.\n"
    "À côté de la fenêtre, les élèves répètent leur leçon de français.\n"
) * 5


@pytest.mark.parametrize("example", [LANGUAGE_MODEL, FINETUNE], ids=lambda path: path.stem)
def test_a_text_reads_the_same_however_it_was_saved(example, tmp_path):
    read_text, path = runpy.run_path(str(example))["read_text"], tmp_path / "text"
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "latin-1"):
        for newline in ("\n", "\r\n", "\r"):
            path.write_text(FRENCH, encoding, newline=newline)
            assert read_text(path, None) == read_text(path, encoding) == FRENCH, encoding
    assert read_text(path, "cp1251") == FRENCH.encode("latin-1").decode("cp1251")
    with pytest.raises(SystemExit, match=r"cannot decode .* as utf-8"):
        read_text(path, "utf-8")
    path.write_bytes(gzip.compress(FRENCH.encode()))
    with pytest.raises(SystemExit, match="found no text"):
        read_text(path, None)


def test_generated_text_prints_in_an_ascii_locale(tmp_path):
    (tmp_path / "text").write_text("éàç" * 100, "utf-8")
    command = [sys.executable, LANGUAGE_MODEL, "--text", tmp_path / "text", "--device=cpu"]
    environment = {"PYTHONIOENCODING": "ascii", "GLOO_SOCKET_IFNAME": "lo"}
    assert "???" in run_command([*command, "--steps=10"], environment).stdout


def idx(tensor):
    return (
        bytes([0, 0, 8, tensor.dim()])
        + struct.pack(f">{tensor.dim()}I", *tensor.shape)
        + tensor.byte().numpy().tobytes()
    )


@pytest.fixture
def striped_digits(tmp_path):
    """Noise, with a bright row whose height is the label; one split gzipped, the other not."""
    for split, count, suffix, encode in [
        ("train", 4096, ".gz", gzip.compress),
        ("t10k", 501, "", bytes),
    ]:
        labels, images = torch.randint(10, (count,)), torch.randint(100, (count, 28, 28))
        images[torch.arange(count), 4 + 2 * labels] = 255
        (tmp_path / f"{split}-images-idx3-ubyte{suffix}").write_bytes(encode(idx(images)))
        (tmp_path / f"{split}-labels.idx1-ubyte{suffix}").write_bytes(encode(idx(labels)))
    return tmp_path


def test_the_classifier_learns_and_donates_every_gradient(striped_digits):
    out = run_command([sys.executable, MNIST, "--data", striped_digits, "--accumulate=4"]).stdout
    assert float(re.findall(r"accuracy ([\d.]+)%", out)[-1]) > 95
    assert "gradients donated while accumulating: 12 of 12" in out


def test_the_classifier_names_a_truncated_file(striped_digits):
    path = striped_digits / "t10k-images-idx3-ubyte"
    path.write_bytes(path.read_bytes()[:-5])
    done = run_command([sys.executable, MNIST, "--data", striped_digits], check=False)
    assert f"{path} should hold" in done.stderr
