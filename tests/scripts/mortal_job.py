"""A user's script with min_workers: ``mortal_job.py FRONT_END SETTINGS DEATHS PACE [EPOCHS]``."""

import json
import os
import sys
from pathlib import Path

import mortal

front_end, settings, deaths, pace, *epochs = sys.argv[1:]
deaths = {int(rank): death for rank, death in json.loads(deaths).items()}
if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":
    deaths = {}
mortal.RUN[front_end](json.loads(settings), Path.cwd(), mortal.Fate(deaths, pace=float(pace)), *map(int, epochs))
if Path("fail afterwards").exists() and os.environ["RANK"] == "1":
    raise ZeroDivisionError
