"""What each guarantee promises, and why it needs each setting. The recorder imports this too."""

from typing import NamedTuple

from tracetui.job.guarantees import Requirement
from tracetui.trace.metadata import Guarantee


class Promise(NamedTuple):
    claim: str
    needs: tuple[str, ...]  # what is up to the script: no setting shows it


_SAME_JOB = "the same code, data, settings and library versions"
PROMISES = {
    Guarantee.RERUN: Promise(
        "The same job gives the same bits twice on the same machines.",
        (_SAME_JOB, "a seed for every generator that training draws from"),
    ),
    Guarantee.RESUME: Promise(
        "A run restored from a checkpoint equals the uninterrupted one.",
        (
            _SAME_JOB,
            "a checkpoint of the model, optimizer, scheduler, scaler and any EMA",
            "every generator, from recorder.rng_state(), and the sampler's place",
        ),
    ),
    Guarantee.CLUSTER: Promise(
        "The same job gives the same bits on other nodes of the same kind.",
        (_SAME_JOB, "the same GPU model, instruction set, world size and ranks per node"),
    ),
    Guarantee.RESHARD: Promise(
        "A checkpoint loads to the same bits under another world size or sharding.",
        ("the same model, loaded whole and without a cast",),
    ),
    Guarantee.EQUIVALENT: Promise(
        "Another layout or implementation differs by rounding alone.",
        (
            "the same starting weights and the same samples in each step, with dropout off",
            "traces recorded with --sketch, and one more with --jitter",
        ),
    ),
}


class RequirementWords(NamedTuple):
    why: str
    fix: str  # one line to paste: shell for a variable, and otherwise Python
    wanted: str = ""  # the accepted values, where the requirement does not list them


STRICT_MODE = "torch.use_deterministic_algorithms(True)"
_FLASH_ATOMICS = "FlashAttention's backward pass adds with atomics, and ignores torch's switch."
_NCCL_CHOICE = (
    "NCCL picks an algorithm by topology and message size, and each adds in its own order."
)
REQUIREMENT_WORDS = {
    "seed": RequirementWords(
        "Unless it is seeded, torch draws a new 64-bit seed in every process.",
        "torch.manual_seed(0)",
        "a seed of your own",
    ),
    "algorithms": RequirementWords(
        "Some ops add from several threads in no fixed order.", STRICT_MODE
    ),
    "warn-only": RequirementWords(
        "With warn_only, fused attention and ops with no deterministic kernel still race.",
        STRICT_MODE,
    ),
    "cudnn-benchmark": RequirementWords(
        "cuDNN picks each convolution's algorithm by timing it.",
        "torch.backends.cudnn.benchmark = False",
    ),
    "inductor": RequirementWords(
        "Inductor picks paddings, templates and reduction sizes by timing them.",
        "torch._inductor.config.deterministic = True",
    ),
    "cublas-workspace": RequirementWords(
        "Streams that share a cuBLAS workspace may get different algorithms.",
        "export CUBLAS_WORKSPACE_CONFIG=:4096:8",
    ),
    "engine-attention": RequirementWords(
        "Transformer Engine's attention uses atomics in its backward pass.",
        "export NVTE_ALLOW_NONDETERMINISTIC_ALGO=0",
    ),
    "flash-variable": RequirementWords(_FLASH_ATOMICS, "export FLASH_ATTENTION_DETERMINISTIC=1"),
    "flash-argument": RequirementWords(
        _FLASH_ATOMICS, "flash_attn_func(q, k, v, deterministic=True)", "True in every call"
    ),
    "nccl-algorithm": RequirementWords(
        _NCCL_CHOICE, "export NCCL_ALGO=Ring", "one algorithm for all-reduce, and not NVLS"
    ),
    "sharded-nccl-algorithm": RequirementWords(
        _NCCL_CHOICE,
        "export NCCL_ALGO=Ring",
        "one algorithm each for all-reduce and reduce-scatter, and not NVLS",
    ),
    "nvls": RequirementWords(
        "With NVLS the switch does the adding, in an order of its own.", "export NCCL_NVLS_ENABLE=0"
    ),
    "threads": RequirementWords(
        "CPU sums follow the thread count, which by default follows the node's cores.",
        "export OMP_NUM_THREADS=1",
        "a number",
    ),
    "dynamic-threads": RequirementWords(
        "OpenMP then picks the thread count by the machine's load, and CPU sums follow it.",
        "unset OMP_DYNAMIC",
        "unset or false",
    ),
    "hash-seed": RequirementWords(
        "The order of a set of strings changes with every process.",
        "export PYTHONHASHSEED=0",
        "a number",
    ),
    "ddp-buckets": RequirementWords(
        "DDP re-sorts its buckets after one step, so a resumed run's first sums differ.",
        "model = DistributedDataParallel(model, find_unused_parameters=True)",
    ),
    "batch-order": RequirementWords(
        "Batches then come in the order in which the workers finish them.",
        "loader = DataLoader(dataset, in_order=True)",
    ),
    "persistent-workers": RequirementWords(
        "Workers that outlive an epoch keep generators that no checkpoint holds.",
        "loader = DataLoader(dataset, persistent_workers=False)",
    ),
}
# Each completes "applies ...".
CONDITIONS = {
    "always": "always",
    "gpu": "on a GPU",
    "parallel": "on a GPU or on several threads",
    "cpu-only": "without a GPU",
    "old-cublas": "on a GPU with torch before 2.10",
    "nccl": "with NCCL on several ranks",
    "whole-nccl": "with NCCL on several ranks, unsharded",
    "sharded-nccl": "with NCCL and a sharded model",
    "compiled-gpu": "with torch.compile on a GPU",
    "transformer-engine": "with Transformer Engine, unless torch's switch was on as it was built",
    "transformers-flash": "with FlashAttention and Transformers",
    "own-flash": "with FlashAttention alone",
    "wide-ddp": "with DDP on three or more ranks",
    "workers": "with DataLoader workers",
}


def wanted(requirement: Requirement) -> str:
    if callable(requirement.accepted):
        return REQUIREMENT_WORDS[requirement.id].wanted
    return " or ".join("unset" if each is None else str(each) for each in requirement.accepted)
