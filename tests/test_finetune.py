"""``examples/finetune.py``, on a tiny GPT-2 in a folder."""

import sys
from functools import cache

import pytest
import torch
import toy
from harness import ROOT, run_alone, run_workers

TEXT = "".join(f"Grüße {number % 7}, and {number % 5} more.\n" for number in range(30))


@cache
def example():
    """Only in workers, and not in the server that all tests' workers are forks of."""
    sys.path.insert(0, str(ROOT / "examples"))
    import finetune

    return finetune


def make_model(folder):
    from tokenizers import ByteLevelBPETokenizer
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    (tokenizer := ByteLevelBPETokenizer()).train_from_iterator([TEXT], 260, show_progress=False)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer).save_pretrained(folder)
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=260, n_positions=16, n_embd=32, n_layer=2, n_head=2, **no_dropout)
    GPT2LMHeadModel(config).save_pretrained(folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    run_alone(make_model, (folder := tmp_path_factory.mktemp("my files ü")) / "gpt")
    (folder / "clean.txt").write_text(TEXT, "utf-8-sig")
    (folder / "SAVED.TXT").write_text(TEXT, "utf-16", newline="\r\n")
    (folder / "latin.txt").write_text(TEXT, "latin-1")
    (folder / "short.txt").write_text("Hello")
    return folder


def run(folder, text, output, *arguments):
    """Returns the weights of the folder that it has written."""
    sys.argv = ["finetune.py", str(folder / text), f"--model={folder / 'gpt'}", f"--output={folder / output}"]
    sys.argv += ["--context=8", "--steps=6", "--checkpoint-every=4", "--lr=1e-3", "--batch-size=2", *arguments]
    example().main()
    return example().AutoModelForCausalLM.from_pretrained(folder / output / "model").state_dict()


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
