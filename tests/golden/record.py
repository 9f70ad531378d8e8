"""Record the golden traces of a new format version: python tests/golden/record.py FOLDER.

The folders of released versions are never recorded again.
"""

import io
import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch

sys.path.insert(0, str(Path(__file__).parents[2]))

import recorder
from recorder.output.sink import Sink
from recorder.tensors.pieces import flat_piece
from tests.golden.contents import contents
from tests.golden.record_jobs import describe_versions_only
from tests.training import flip, mlp, train


def record(path, upset):
    torch.manual_seed(0)
    model = mlp(norm=torch.nn.BatchNorm1d(16), drop=torch.nn.Dropout())
    due = []
    model.act.register_forward_hook(lambda *args: flip(args[2]) if due.pop() else None)
    options = {"steps": "1:3", "stats": True, "keep": "act", "replay": True, "sketch": True}
    with recorder.record(path, **options) as run:
        train(model, steps=4, before_step=lambda step: due.append(upset and step == 2))
        run.mark("epoch", 1)
        run.mark("piece", flat_piece(torch.arange(5.0), -2, (3, 4), "0-1"))
        torch.save(model.state_dict(), checkpoint := io.BytesIO())
        torch.load(io.BytesIO(checkpoint.getvalue()))


if __name__ == "__main__":
    os.chdir(Path(__file__).parents[2])
    folder = Path(sys.argv[1])
    torch.set_num_threads(1)
    with (
        mock.patch("socket.gethostname", return_value="node"),
        mock.patch.object(Sink, "describe", describe_versions_only),
    ):
        for side in "ab":
            record(folder / f"{side}.trace", upset=side == "b")
    expected = {side: contents(folder / f"{side}.trace") for side in "ab"}
    (folder / "contents.json").write_text(json.dumps(expected, indent=1) + "\n")
