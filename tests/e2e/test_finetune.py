"""``examples/finetune.py``, on a tiny GPT-2 in a folder."""

import sys

import pytest
import torch
import toy
from finetuning import TEXT, example, make_model, run
from harness import run_alone, run_workers


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    run_alone(make_model, (folder := tmp_path_factory.mktemp("my files ü")) / "gpt")
    (folder / "clean.txt").write_text(TEXT, "utf-8-sig")
    (folder / "SAVED.TXT").write_text(TEXT, "utf-16", newline="\r\n")
    (folder / "latin.txt").write_text(TEXT, "latin-1")
    (folder / "short.txt").write_text("Hello")
    return folder


def runs(folder):
    plain = run(folder, "SAVED.TXT", "two", "--encoding=UTF-16")
    whole = run(folder, "clean.txt", "compressed", "gradient_compression=yes")
    resume = f"--resume={folder / 'compressed/checkpoints/4.ckpt'}"
    return plain, whole, run(folder, "clean.txt", "resumed", "gradient_compression=yes", resume)


def test_it_equals_one_process_and_resumes_exactly(folder):
    plain, whole, resumed = run_workers(2, runs, folder)[0]
    toy.assert_match([plain], run_alone(run, folder, "clean.txt", "one", "--batch-size=4"), 1e-4)
    toy.assert_identical([whole, resumed])
    assert toy.distance(plain, whole) > 0.01
    assert torch.load(folder / "two/checkpoints/6.ckpt", weights_only=True)["global_step"] == 6


def complaints(folder):
    (folder / "taken" / "model").mkdir(parents=True)
    torch.save({"global_step": 5}, folder / "old.ckpt")
    told = []
    example().argparse.ArgumentParser.exit = lambda _, status, message: sys.exit(message)
    for arguments in (
        ["latin.txt", "out"],
        ["short.txt", "out"],
        ["absent.txt", "out"],
        ["clean.txt", "taken"],
        ["clean.txt", "out", "--context=17"],
        ["clean.txt", "out", "--steps=0"],
        ["clean.txt", "out", "num_worker=2"],
        ["clean.txt", "out", "gradient_compression"],
        ["clean.txt", "out", f"--resume={folder / 'short.txt'}"],
        ["clean.txt", "out", f"--resume={folder / 'old.ckpt'}", "--steps=5"],
        ["clean.txt", "taken", f"--resume={folder / 'old.ckpt'}"],
    ):
        with pytest.raises(SystemExit) as stop:
            run(folder, *arguments)
        told.append(stop.value.code)
    return told


def test_bad_input_is_named_before_anything_is_written(folder):
    causes = [
        "--encoding",
        "needs 90",
        "No such file",
        "has a model already",
        "the 16 tokens",
        "--steps must",
        "mean",
    ]
    causes += ["not KEY=VALUE", "is no checkpoint", "is from step 5", "has a model already"]
    for cause, message in zip(causes, run_alone(complaints, folder), strict=True):
        assert cause in message
    assert not (folder / "out").exists()
