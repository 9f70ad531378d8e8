"""Trains folds in the way that the first argument names. FAULT names the fold that goes wrong."""

import concurrent.futures
import io
import multiprocessing
import os
import sys

import torch
from torch import nn


class Noisy(torch.utils.data.Dataset):
    """Its workers run a module too."""

    transform = nn.Tanh()

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.transform(torch.full((4,), index / 7))


def train(fold, workers=0):
    torch.manual_seed(int(fold))
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, batch in enumerate(torch.utils.data.DataLoader(Noisy(), 2, num_workers=workers)):
        if step == 1 and os.environ.get("CRASH") == str(fold) and "--resume" not in sys.argv:
            raise RuntimeError("crash")
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        if step == 1 and os.environ.get("FAULT") == str(fold):
            model[2].weight.grad += 1e-3
        optimizer.step()


def prepare(item):
    return float(nn.Tanh()(torch.tensor(item + os.getpid() / 1e6)))


def in_child(method, fold):
    child = multiprocessing.get_context(method).Process(target=train, args=(fold,))
    child.start()
    child.join()


def main(how, *folds):
    folds = [each for each in folds if each.isdigit()]
    fork = multiprocessing.get_context("fork")
    if how == "here":
        for fold in folds:
            train(fold)
    elif how == "workers":
        train(folds[0], workers=2)
        with fork.Pool(2) as pool:
            pool.map(prepare, range(4))
    elif how in ("fork", "spawn", "forkserver"):
        train(folds[0])
        in_child(how, folds[1])
    elif how == "os.fork":
        train(folds[0])
        if not os.fork():
            train(folds[1])
            os._exit(0)
        os.wait()
    elif how == "pool":
        with fork.Pool(2) as pool:
            pool.map(train, folds[:: int(os.environ.get("ORDER", "1"))], chunksize=1)
    elif how == "executor":
        with concurrent.futures.ProcessPoolExecutor(2, fork) as pool:
            list(pool.map(train, folds))
    elif how == "save":
        is_faulty = os.environ.get("FAULT") == folds[0]
        if os.environ.get("CACHED") != folds[0]:
            torch.save({"average": torch.ones(3) + is_faulty}, io.BytesIO())
    elif how == "ranks":
        torch.distributed.init_process_group("gloo")
        train(folds[0])
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
