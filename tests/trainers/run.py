"""`python -m tests.trainers.run TRAINER FOLDER [--resume N] [--record PATH]`, on any ranks."""

import argparse
import importlib
import os
from contextlib import nullcontext

import torch

import recorder

parser = argparse.ArgumentParser()
parser.add_argument("trainer")
parser.add_argument("folder")
parser.add_argument("--resume", type=int)
parser.add_argument("--record")
options = parser.parse_args()

torch.set_num_threads(1)
runs = importlib.import_module(f"tests.trainers.with_{options.trainer}")
extra = {}
if options.trainer == "lightning" and "WORLD_SIZE" in os.environ:
    extra = {"devices": int(os.environ["WORLD_SIZE"]), "strategy": "ddp"}
with recorder.record(options.record) if options.record else nullcontext():
    model = runs.train(options.folder, options.resume, **extra)
if os.environ.get("RANK", "0") == "0":
    torch.save(model.state_dict(), f"{options.folder}/weights-{options.resume}.pt")
