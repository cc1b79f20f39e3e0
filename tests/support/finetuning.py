"""Runs ``examples/finetune.py`` on a tiny GPT-2."""

import sys
from functools import cache

import torch
from harness import ROOT

TEXT = "".join(f"Grüße {number % 7}, and {number % 5} more.\n" for number in range(30))


@cache
def example():
    """Only in workers, and not in the server that all tests' workers are forks of."""
    sys.path.insert(0, str(ROOT / "examples"))
    import finetune

    return finetune


def make_model(folder, positions=16):
    from tokenizers import ByteLevelBPETokenizer
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    (tokenizer := ByteLevelBPETokenizer()).train_from_iterator(
        [TEXT], 260, show_progress=False, special_tokens=["<end>"]
    )
    PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer, eos_token="<end>").save_pretrained(folder)
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=260,
        bos_token_id=0,
        eos_token_id=0,
        n_positions=positions,
        n_embd=32,
        n_layer=2,
        n_head=2,
        **no_dropout,
    )
    GPT2LMHeadModel(config).save_pretrained(folder)


def run(folder, text, output, *arguments):
    """Returns the weights of the folder that it has written."""
    sys.argv = ["finetune.py", str(folder / text), f"--model={folder / 'gpt'}", f"--output={folder / output}"]
    sys.argv += ["--context=8", "--steps=6", "--checkpoint-every=4", "--lr=1e-3", "--batch-size=2", *arguments]
    example().main()
    return example().AutoModelForCausalLM.from_pretrained(folder / output / "model").state_dict()
