"""Importing torch takes seconds, so one launch runs many checks. Each rank writes how each went to a file."""

import json
import os
import sys
import traceback
from pathlib import Path

import torch

IS_NEW = torch.__version__ >= "2.14"


def run_checks(namespace):
    outcomes = {}
    for name, check in list(namespace.items()):
        if name.startswith("check_"):
            try:
                check()
                outcomes[name] = None
            except BaseException:
                outcomes[name] = traceback.format_exc()
            Path(sys.argv[1], f"{os.environ['RANK']}.json").write_text(json.dumps(outcomes))
