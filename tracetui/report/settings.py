"""Why a setting that differs between two runs matters, or does not."""

from tracetui.diagnose.result import Circumstance, SettingDifference

from .summary import SettingRow

EFFECTS = {
    "no-arithmetic": "It sets paths, logging or networking, and no arithmetic.",
    "threads": "CPU sums are split by the number of threads.",
    "vector-width": "CPU kernels add in an order that follows the width of their vectors.",
    "release": "Kernels change between releases.",
    "precision": "It sets the precision.",
    "cpu-precision": "It sets the precision on the CPU.",
    "gpu-precision": "It sets the precision on the GPU.",
    "deterministic-kernels": "Deterministic kernels add in another order.",
    "cpu-kernels": "It picks the CPU's kernels.",
    "attention-kernel": "It picks the kernel for attention.",
    "gpu-kernels": "It picks the GPU's kernels.",
    "gpu-model": "Kernels, and how they split their sums, follow the GPU.",
    "world-size": "Gradients are summed over other ranks.",
    "collective-order": "It sets the order in which collectives add.",
    "optimizer": "The optimizer was built with other settings.",
    "model": "The models are built differently.",
    "generator": "It matters if training draws from this generator.",
    "batches": "It can change which samples make up a batch.",
    "code": "The runs may not have run the same code.",
    "inductor": "It changes the code that Inductor writes.",
    "mid-run": "The script changed this setting in mid-run.",
    "maybe-gpu-kernels": "It can change which GPU kernels run.",
    "maybe-kernels": "It can change which kernels run.",
    "package": "It matters if training uses it.",
    "cpu-model": "Math libraries pick their kernels by the CPU.",
    "hash-seed": "It matters if the script walks a set of strings.",
    "library-threads": "Libraries split their sums by the number of threads.",
    "unwritten-memory": "It matters if unwritten memory is read.",
    "arguments": "The arguments may set something else.",
    "machine": "Sound machines of one kind compute the same bits.",
    "cores": "Sums follow torch.num_threads, which is compared apart.",
    "mode": "The settings that it led to are compared apart.",
    "sources": "The sources of the data are compared apart.",
    "folds": "The steps at which each training began are compared apart.",
    "layout": "It can change the order in which collectives add.",
    "variable": "A library that training uses may read it.",
    "unknown": "Its effect is not known.",
}
CIRCUMSTANCES = {
    Circumstance.ONLY_START_PROMISED: "Only the starting state is promised.",
    Circumstance.REPLACED_BY_CHECKPOINT: "The checkpoint is meant to replace it.",
    Circumstance.NO_GPU: "Neither run used a GPU.",
    Circumstance.ONLY_NAMES_DIFFER: "The arguments that differ seem to name only files or the job.",
    Circumstance.UNSEEDED: "Neither run seems to seed torch. {effect}",
    Circumstance.ON_GPU: "{effect} These runs train on a GPU.",
    Circumstance.IN_ONE_TRACE: "Only one trace holds it. {effect}",
    Circumstance.AFFECTS_LOADING: "It can change how a checkpoint is loaded.",
}


def setting_row(found: SettingDifference) -> SettingRow:
    why = EFFECTS[found.effect] if found.effect else ""
    if found.circumstance is not None:
        why = CIRCUMSTANCES[found.circumstance].format(effect=why)
    return SettingRow(found.key, found.a, found.b, found.relevance, why)
