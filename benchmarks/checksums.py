"""Our digest beside torch.hash_tensor and the norm: how fast each is, and what each detects."""

import statistics
import time
from collections.abc import Callable

import torch

from recorder.tensors.digest import host

TRIALS, ELEMENTS = 500, 4096
Checksum = Callable[[torch.Tensor], object]


def _ours(digest: host.MemoryDigest) -> Checksum:
    return lambda tensor: digest(tensor.data_ptr(), 4, (tensor.numel(),), ())


CHECKSUMS: dict[str, Checksum] = {
    "digest": _ours(host.digest_memory),
    "digest, numpy": _ours(host.numpy_digest),
    "hash_tensor": lambda tensor: torch.hash_tensor(tensor).item(),
    # As text, or a NaN would differ from itself and pass for a detection.
    "norm": lambda tensor: repr(torch.linalg.vector_norm(tensor, 1, dtype=torch.float64).item()),
}


def swap(a: torch.Tensor, b: torch.Tensor, i: int, j: int) -> None:
    b[i], b[j] = a[j], a[i]


def one_low_bit(a: torch.Tensor, b: torch.Tensor, i: int, j: int) -> None:
    b.view(torch.int32)[i] ^= 1


def two_sign_flips(a: torch.Tensor, b: torch.Tensor, i: int, j: int) -> None:
    b[i], b[j] = -a[i], -a[j]


def signed_zero(a: torch.Tensor, b: torch.Tensor, i: int, j: int) -> None:
    a[i], b[i] = 0.0, -0.0


def nan_payload(a: torch.Tensor, b: torch.Tensor, i: int, j: int) -> None:
    a.view(torch.int32)[i], b.view(torch.int32)[i] = 0x7FC00000, 0x7FC00001 + j


def beside_a_nan(a: torch.Tensor, b: torch.Tensor, i: int, j: int) -> None:
    a[i] = b[i] = torch.nan
    b[j] += 1


CHANGES = (one_low_bit, swap, two_sign_flips, signed_zero, nan_payload, beside_a_nan)


def detected(checksum: Checksum, change: Callable[..., None]) -> float:
    generator, found = torch.Generator().manual_seed(0), 0
    for _ in range(TRIALS):
        a = torch.randn(ELEMENTS, generator=generator)
        b = a.clone()
        change(a, b, *torch.randperm(ELEMENTS, generator=generator)[:2].tolist())
        found += checksum(a) != checksum(b)
    return found / TRIALS


def gigabytes_a_second() -> dict[str, float]:
    tensor = torch.randn(2**18)
    times: dict[str, list[float]] = {name: [] for name in CHECKSUMS}
    for _ in range(30):
        for name, checksum in CHECKSUMS.items():
            started = time.process_time()
            for _ in range(20):
                checksum(tensor)
            times[name].append((time.process_time() - started) / 20)
    return {name: tensor.nbytes / statistics.median(each) / 1e9 for name, each in times.items()}


def report() -> None:
    speeds = gigabytes_a_second()
    print(f"\n{'checksums':<22}" + "".join(f"{name:>15}" for name in CHECKSUMS))
    print(f"{'GB/s at 1 MiB':<22}" + "".join(f"{speed:>15.1f}" for speed in speeds.values()))
    ratios = (speed / speeds["hash_tensor"] for speed in speeds.values())
    print(f"{'against hash_tensor':<22}" + "".join(f"{ratio:>14.1f}x" for ratio in ratios))
    for change in CHANGES:
        shares = "".join(f"{detected(each, change):>15.0%}" for each in CHECKSUMS.values())
        print(f"{change.__name__.replace('_', ' '):<22}{shares}")
