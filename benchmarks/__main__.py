"""Measures the README's figures, or all of them, and writes report.md and the plots. It goes on after a break."""

import argparse
import json
import os
import platform
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

from benchmarks import exchange, faults, finetune, hugging_face, network, parallel, plot, race, scaling, telemetry
from benchmarks.command import FASHION_MNIST
from benchmarks.launch import ROOT

_MODULES = (race, scaling, network, finetune, hugging_face, exchange, telemetry, parallel, faults)
_SECTIONS = {each.__name__.rpartition(".")[2]: each for each in _MODULES}
_PARTS = [f"{name}.{part}" for name, section in _SECTIONS.items() for part in section.PARTS]
_README = {
    "race.text": ["--links", "100mbit"],
    "hugging_face.race": [],
    "scaling.text": ["--workers=8", "--methods=local_10", "--untuned"],
    "scaling.bytes": [],
    "faults.latency": ["--only-kills"],
}
"""The parts that the README quotes, with the options that leave out all else."""


def parse_arguments() -> argparse.Namespace:
    epilog = f"Each section is also a command with more options: python -m benchmarks.{{{','.join(_SECTIONS)}}} --help"
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__, epilog=epilog)
    parser.add_argument("--full", action="store_true", help="all parts, with their surveys and soaks: many hours")
    parser.add_argument(
        "--only", nargs="+", choices=[*_SECTIONS, *_PARTS], metavar="SECTION[.PART]", help="run these, as --full would"
    )
    parser.add_argument("--folder", type=Path, default="results", help="parts that it has already are not run again")
    parser.add_argument("--fashion-mnist", type=Path, default=FASHION_MNIST, metavar="FOLDER")
    return parser.parse_args()


def run(name: str, folder: Path, images: Path, more: list[str]) -> bool:
    """The table is written last, so it marks the part as done."""
    section, part = name.split(".")
    options = [f"--parts={part}", f"--json={folder / name}.json", f"--fashion-mnist={images}", *more]
    origin, start = _origin(), time.monotonic()
    command = [sys.executable, "-m", f"benchmarks.{section}", *options]
    process = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False)
    if process.returncode == 0:
        tables = process.stdout.partition(f"### {part}\n")[2].strip()
        text = f"## {name}\n\n{origin}; {(time.monotonic() - start) / 60:.0f} min.\n\n{tables}\n"
        (folder / f"{name}.md").write_text(text)
        print(text, flush=True)
    return process.returncode == 0


def gather(folder: Path) -> None:
    done = [name for name in _PARTS if (folder / f"{name}.md").exists()]
    (folder / "report.md").write_text("\n".join((folder / f"{name}.md").read_text() for name in done))
    figures = {name: json.loads((folder / f"{name}.json").read_text())[name.partition(".")[2]] for name in done}
    if races := {job: figures[f"race.{job}"] for job in race.PARTS if f"race.{job}" in done}:
        plot.draw_race(races, folder / "race.png")
    if {"scaling.text", "scaling.bytes"} <= figures.keys():
        plot.draw_scaling(figures["scaling.text"]["8"], figures["scaling.bytes"], folder / "scaling.png")
    if "exchange.quality" in done:
        plot.draw_quality(figures["exchange.quality"]["text"], folder / "quality.png")


def _origin() -> str:
    commit = subprocess.run("git describe --always --dirty", shell=True, cwd=ROOT, capture_output=True, text=True)
    machine = f"{os.cpu_count()} cores ({platform.machine()}), torch {version('torch')}"
    return f"{machine}, Lightning {version('lightning')}, commit {commit.stdout.strip() or 'unknown'}"


def main() -> None:
    arguments = parse_arguments()
    only = arguments.only or _PARTS * arguments.full
    wanted = {name: [] for name in _PARTS if name in only or name.partition(".")[0] in only} or _README
    folder = arguments.folder.resolve() / ("full" if only else "readme")
    folder.mkdir(parents=True, exist_ok=True)
    due = [name for name in wanted if not (folder / f"{name}.md").exists()]
    failed = [name for name in due if not run(name, folder, arguments.fashion_mnist.resolve(), wanted[name])]
    gather(folder)
    print(f"The report is {folder / 'report.md'}")
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
