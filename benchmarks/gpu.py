"""Measures the codecs on a GPU. It needs no test hosts."""

import sys

import torch

from benchmarks import catalogue, micro, report


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU that torch can use.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print(report.codecs_table(micro.measure_codecs(catalogue.CODECS, "cuda")))


if __name__ == "__main__":
    main()
