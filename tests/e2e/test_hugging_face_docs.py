"""The Hugging Face guide, its reference and ``examples/lora.py``. A tiny GPT-2 in a folder stands for distilgpt2."""

import json
import os
import re
import shlex
import signal
import sys
from contextlib import ExitStack

import pytest
import torch
from finetuning import make_model
from harness import ROOT, Program, free_port, run_alone, run_program
from safetensors.torch import load_file

from lightning_distrain.tunnel import tokens

GUIDE, REFERENCE = (
    [text for _, text in re.findall(r"```(\w*)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)]
    for page in ("guides/hugging-face.md", "hugging-face.md")
)
TRAIN, RUN, LOAD, ON_TWO_HOSTS, LOOP = GUIDE
WITH_COUNTERS, LORA, FINE_TUNE = REFERENCE
OFFLINE = {"HF_HUB_OFFLINE": 1, "HF_HUB_DISABLE_TELEMETRY": 1, "OMP_NUM_THREADS": 1}
WITHOUT_US = "import sys\nsys.modules['lightning_distrain'] = None\n"


@pytest.fixture
def folder(tmp_path):
    run_alone(make_model, tmp_path / "distilbert" / "distilgpt2", positions=128)
    return tmp_path


def start(line, folder, **variables):
    words = shlex.split(line.replace("=first", "=127.0.0.1").replace("examples/", f"{ROOT}/examples/"))
    settings = dict(each.split("=") for each in words[: words.index("python")])
    command = words[words.index("python") + 1 :]
    return Program(sys.executable, *command, cwd=folder, variables=OFFLINE | settings | variables)


def finish(*programs):
    with ExitStack() as stack:
        for program in programs:
            stack.enter_context(program)
        for program in programs:
            assert program.finish(200) == 0, program.output
    return programs[0].output


def adapter(folder):
    return load_file(folder / "adapter" / "adapter_model.safetensors")


def unmarked(script):
    """The script for one stock process, with both workers' batch."""
    assert len(re.findall(r"  # \d\n", script)) == 2
    return WITHOUT_US + re.sub(r".*  # \d\n", "", script).replace("train_batch_size=4", "train_batch_size=8")


def test_the_guides_trainer_gives_the_adapter_of_one_stock_process(folder):
    # Without a seed the adapter starts at random, and what auto_tune chooses depends on the clock.
    script = TRAIN.replace("\nname =", "\nimport torch; torch.manual_seed(0)\nname =")
    (folder / "train.py").write_text(unmarked(script) + LOAD)
    finish(start(RUN, folder))
    expected = adapter(folder)
    (folder / "train.py").write_text(script.replace("auto_tune=True, ", ""))
    assert "2 on 1 host" in finish(start(RUN, folder))
    torch.testing.assert_close(adapter(folder), expected, rtol=1e-3, atol=1e-4)
    (folder / "load.py").write_text(WITHOUT_US + LOAD)
    finish(start("python load.py", folder))


def test_the_guides_trainer_learns_on_two_hosts(folder):
    (folder / "train.py").write_text(TRAIN)
    port = free_port()
    output = finish(*(start(line, folder, MASTER_PORT=port) for line in ON_TWO_HOSTS.splitlines()))
    first, *_, last = map(float, re.findall(r"'loss': '([\d.]+)'", output))
    assert "2 on 2 hosts" in output
    assert last < first
    assert adapter(folder)


@pytest.mark.parametrize("launcher", ["python", "python -m accelerate.commands.launch --multi_gpu --num_processes=2"])
def test_the_guides_loop_learns(launcher, tmp_path):
    (tmp_path / "loop.py").write_text(LOOP)
    port = f"--main_process_port={free_port()}" * ("launch" in launcher)
    losses = re.findall(r"epoch \d: loss ([\d.]+)", finish(start(f"{launcher} {port} loop.py", tmp_path)))
    assert len(losses) == 3
    assert float(losses[-1]) < 0.3


def test_the_loop_with_its_own_counters_resumes(tmp_path):
    head, body = LOOP.split("for epoch in range(3):\n    for batch, labels in loader:\n")
    step = "def train_on(pair):\n        batch, labels = pair\n" + body.partition("    accelerator.print")[0]
    stop = "        if state['steps'] == int(sys.argv[1]):\n            os.kill(os.getpid(), signal.SIGUSR1)\n"
    settings = head.replace("auto_tune=True", "recovery={'resume_folder': 'saved'}")
    script = f"import os, signal, sys\n{settings}epochs = 2\n{step}{stop}{WITH_COUNTERS}"
    (tmp_path / "loop.py").write_text(script + "accelerator.print('steps', state['steps'])\n")
    assert "Stopped by" in run_program(sys.executable, "loop.py", 40, cwd=tmp_path, variables=OFFLINE, succeeds=False)
    output = finish(start("python loop.py -1", tmp_path))
    assert "Resuming from" in output
    assert f"steps {2 * 4096 // (2 * 2 * 32)}" in output


def write_texts(folder):
    texts = [json.dumps({"text": "Grüße " * (number % 9) + str(number)}, ensure_ascii=False) for number in range(301)]
    (folder / "texts.jsonl").write_text("\n".join(texts) + "\n\n", "utf-8-sig", newline="\r\n")


@pytest.mark.timeout(480)
def test_the_lora_example_outlives_a_host_and_resumes_to_the_undisturbed_adapter(folder):
    write_texts(folder)
    command = f"{LORA.replace('--workers 2', '')} --steps 400 --checkpoint-every 20"
    finish(start(f"{command} --batch-size 8 --output calm", folder))
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "NNODES": "2:3", tokens.VARIABLE: tokens.new()}
    with start(command, folder, NODE_RANK=0, **job) as first, start(command, folder, **job) as second:
        first.wait_for(lambda: list(folder.glob("lora/recovery/*.ckpt")), 200)
        first.process.kill()
        second.wait_for(lambda: "Going on with 1 worker" in second.output)
        os.kill(second.process.pid, signal.SIGTERM)
        assert second.finish() == 143, second.output
    assert "Resuming from" in finish(start(f"{command} --workers 2", folder))
    torch.testing.assert_close(adapter(folder / "lora"), adapter(folder / "calm"), rtol=1e-2, atol=2e-3)


def test_the_lora_example_goes_on_after_a_bad_line_is_removed(folder):
    lines = [json.dumps({"text": f"Number {number}"}) for number in range(3000)]
    command = f"{LORA} --steps 220"
    (folder / "texts.jsonl").write_text("\n".join([*lines[:2100], "{}", *lines[2100:]]))
    with start(command, folder) as program:
        assert program.finish(200) == 1
    assert "Line 2101 of texts.jsonl" in program.output
    (folder / "texts.jsonl").write_text("\n".join(lines))
    assert re.search("Resuming from .*failure-step", finish(start(command, folder)))
    finish(start(f"{command} --output calm", folder))
    torch.testing.assert_close(adapter(folder / "lora"), adapter(folder / "calm"), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("content", "cause"), [('{"prompt": "a"}', "has no text under the key 'text'"), ("a, b", "Line 1 of texts.jsonl")]
)
def test_the_lora_example_refuses_a_file_before_workers_start(content, cause, tmp_path):
    (tmp_path / "texts.jsonl").write_text(content)
    with start(LORA, tmp_path) as program:
        assert program.finish() == 2
    assert cause in program.output


def test_the_fine_tune(folder):
    (folder / "book.txt").write_text("Grüße, and more. " * 200, "utf-8")
    assert "Validation loss" in finish(start(f"{FINE_TUNE} --steps 2", folder))
    assert (folder / "finetuned" / "model" / "model.safetensors").is_file()
