from itertools import count

import pytest
import torch

import recorder
import tracetui


class Bench:
    """Records each training once, and compares two of them."""

    def __init__(self, folder):
        self._folder, self._numbers, self._paths = folder, count(), {}

    def record(self, training, seed=None, **options):
        key = id(training), seed, *options.items()
        if key not in self._paths:
            path = self._folder / f"{next(self._numbers)}.trace"
            options |= {"jitter": True, "jitter_seed": seed} if seed else {}
            with recorder.record(path, **{"sketch": True, **options}):
                training()
            self._paths[key] = path, training
        return self._paths[key][0]

    def compare(self, a, b, *, noisy=None, runs=1, **options):
        noise = [self.record(noisy or a, seed) for seed in range(1, runs + 1)]
        sides = self.record(a), self.record(b)
        return tracetui.compare(*sides, guarantee="equivalent", noise=noise, **options)


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield Bench(tmp_path_factory.mktemp("traces"))
    torch.set_num_threads(threads)
