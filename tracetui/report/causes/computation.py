"""The wording of evidence about what ran, and how: modes, branches, kernels and collectives."""

from ..guarantees import STRICT_MODE
from .inputs import SORT_SETS
from .templates import Wording, WordingTable


def _left_training(text: str, module: str, eval_pass: str) -> Wording:
    """A row with the advice for a module that trains inside a model in eval mode."""
    return Wording(
        text,
        f"Switch {module} to eval mode too for that pass: look for a `train()` call after "
        "`model.eval()`, an override of `train`, or a module that the model does not register.",
        "model.eval()\nassert not any(module.training for module in model.modules())\n"
        f"...  # {eval_pass}\nmodel.train()",
    )


_FORMULAS = "Run the same code: formulas that are equal on paper round differently."
_SAME_DTYPES = "Use the same autocast regions and dtypes in both runs."
_EQUAL_INPUTS = "Every rank put equal bits into the collective, and its result differs"

WORDING: WordingTable = {
    "modes-differ": Wording(
        "{record:name} ran in eval mode in A and in training mode in B",
        "Switch to eval mode for every validation pass, and back after it.",
        "model.eval()\n...  # validate\nmodel.train()",
    ),
    ("modes-differ", "a_is_training"): Wording(
        "{record:name} ran in training mode in A and in eval mode in B"
    ),
    ("modes-differ", "eval_pass"): _left_training(
        "{text}. {eval_pass} was in eval mode in both", "{record:name}", "{eval_pass:pass}"
    ),
    "extra-pass": Wording(
        "Only {side} ran {record}. It was in training mode, so the pass updated "
        "{are_statistics:buffers}, even under `no_grad`",
        "Switch to eval mode for that pass.",
        "model.eval()\n...  # {record.source}\nmodel.train()",
    ),
    ("extra-pass", "training_module"): _left_training(
        "Only {side} ran {record}. It was in eval mode, but {training_module:name} was in training "
        "mode, so the pass updated {are_statistics:buffers}, even under `no_grad`",
        "{training_module:name}",
        "{record:pass}",
    ),
    "extra-eval-pass": _left_training(
        "Only {side} ran {record}. It was in eval mode, but the running statistics of {module} "
        "differ, so suspect that this module was left in training mode",
        "{module}",
        "{record:pass}",
    ),
    "extra-recomputation": Wording(
        "Only {side} ran {record:name} again in backward, as activation checkpointing does. It was "
        "in training mode, so it updated its {are_statistics:buffers} twice",
        "Checkpoint the same modules in both runs, or keep {record:name} out of the checkpointed "
        "part.",
        "checkpoint(block, x, use_reentrant=False)  # in both runs, or in neither",
    ),
    "recomputation-differs": Wording(
        "{record} gave another result when backward recomputed it, from equal arguments, so the "
        "gradients are not those of the forward pass"
    ),
    ("recomputation-differs", "side"): Wording("In {side}, {text}"),
    "recomputation-not-rewound": Wording(
        "It drew from a generator that was not rewound",
        "Let activation checkpointing rewind torch's generator.",
        "checkpoint(block, x, use_reentrant=False, preserve_rng_state=True)",
    ),
    ("recomputation-not-rewound", "has_own_generator"): Wording(
        "It drew from a `torch.Generator`, which activation checkpointing does not rewind",
        "Draw from the default generator there, or draw outside the checkpointed part.",
        "noise = torch.rand(shape, generator=generator)\n"
        "checkpoint(block, x, noise, use_reentrant=False)",
    ),
    "recomputation-in-other-mode": Wording(
        "It was in training mode in one pass, and in eval mode in the other",
        "Switch the mode only after `backward()`.",
        "loss.backward()\nmodel.eval()",
    ),
    "recomputation-read-other-state": Wording(
        "Its {tensor} had changed by then",
        "Change {tensor} only after `backward()`, or keep {record:name} out of the checkpointed "
        "part.",
        "# {record:line}: call {record:name} outside checkpoint(...)",
    ),
    "recomputation-source-unknown": Wording(
        "The traces do not show why. Suspect a Python value that changes with each call, such as a "
        "counter or a draw, or an op that is not deterministic",
        "Compute that value outside the checkpointed part, and pass it in.",
        "checkpoint(block, x, value, use_reentrant=False)  # for {record:line}",
    ),
    "inputs-reordered": Wording(
        "{record} got the same tensors in another order, and sums follow the order",
        "Loop over a list, and not over a set: its order changes with the process.",
        SORT_SETS,
    ),
    ("inputs-reordered", "hash_seed"): Wording("{text}. {hash_seed}"),
    "extra-reduction": Wording(
        "Only {side} has {record} here, so the sums take another order",
        "Reduce after the same microbatches in both runs.",
        "with model.no_sync():\n    ...  # each microbatch but the last",
    ),
    "code-paths-differ": Wording(
        "Only {side} ran {record}",
        "Run that code in both runs, or in neither.",
        "# {where}: take the same branch in both runs",
    ),
    ("code-paths-differ", "counterpart"): Wording("{text}; the other ran {counterpart}", _FORMULAS),
    ("code-paths-differ", "is_one_line"): Wording(
        "Only {side} ran {record} on {record:tensors}; the other ran it on {counterpart:tensors}"
    ),
    ("code-paths-differ", "is_backward"): Wording(
        "The backward graphs of {record:name} differ, though its results are equal", _FORMULAS
    ),
    ("code-paths-differ", "code_keys"): Wording("{text}. The code differs ({code_keys})"),
    ("code-paths-differ", "commit"): Wording(snippet="git diff {commit.a} {commit.b}"),
    ("code-paths-differ", "hash_seed"): Wording(
        "{text}. {hash_seed}, which changes the order of a set"
    ),
    ("code-paths-differ", "backward_passes"): Wording(
        "{text}. In this step A ran {backward_passes[0]} and B {backward_passes[1]} "
        "backward passes",
        "Step at the same points: look for a skipped step, or other accumulation.",
    ),
    ("code-paths-differ", "may_be_lost_state"): Wording(
        "{text}. The branch may rest on a counter or flag that {restored} lost",
        "Restore whatever the branch tests, such as the step or the epoch.",
        'step = checkpoint["step"]  # on resume',
    ),
    "writers-differ": Wording(
        "{tensor} of {record} comes from {a} in A, and {b} in B",
        _FORMULAS,
        "# {record.source}: pass the same tensors, in the same order, in both runs",
    ),
    ("writers-differ", "is_one_line"): Wording(
        "{tensor} of {record} comes from another result of {a}"
    ),
    "dtypes-differ": Wording(
        "{a:input} of {record} is {a.slot.dtype} in A and {b.slot.dtype} in B",
        _SAME_DTYPES,
        "with torch.autocast({a:autocast}):\n    ...  # in both runs",
    ),
    "extra-cast": Wording(
        "Only {side} casts from {from_dtype} to {to_dtype}, in {record}",
        _SAME_DTYPES,
        "# {record.source}: cast alike in both runs",
    ),
    "compiled-in-one-run": Wording(
        "Only {side} ran compiled code, and fused kernels round differently",
        "Compile both runs, or neither.",
        "model = torch.compile(model)  # in both runs",
    ),
    "attention-backends-differ": Wording(
        "The attention backends differ: A ran {a:attention}, and B {b:attention}",
        "Pin one backend with `torch.nn.attention.sdpa_kernel`.",
        "with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):\n"
        "    ...  # the forward pass, in both runs",
    ),
    "kernels-differ": Wording(
        "{record} launched other kernels, or other launch shapes. That is autotuning or a library "
        "change, not a race",
        "Turn off autotuning by timing, or cache its choices, and use the same library versions.",
        f"torch.backends.cudnn.benchmark = False\n{STRICT_MODE}  # which also stops "
        "Inductor's timing",
    ),
    ("kernels-differ", "config"): Wording(
        "The kernel's {config:change}. That is autotuning or a library change, not a race"
    ),
    "settings-differ": Wording(
        "{settings:settings}", "Give both runs the same settings.", "{settings:as_in_a}"
    ),
    ("settings-differ", "op"): Wording("{text}. That can change {op}, which got equal inputs"),
    "strides-differ": Wording(
        "{tensor} of {record} holds equal values, but {a:strides} in A and {b:strides} in B. "
        "Kernels add in the order of memory",
        "Use one memory format in both runs.",
        "model.to(memory_format=torch.contiguous_format)\ninputs = inputs.contiguous()",
    ),
    "known-to-race": Wording(
        "{record} got equal tensors and arguments, and {hazard:races}. It ran on "
        "{cpu_threads:threads}, with deterministic mode {mode:mode}",
        "{race[0]}",
        "{race[1]}",
    ),
    "replay-differed": Wording("Run twice on the same inputs, {op}", "{race[0]}", "{race[1]}"),
    ("replay-differed", "source"): Wording("{text} at {source}"),
    ("replay-differed", "calls"): Wording(
        "{text} gave two results in {mismatches:,} of {calls:calls}"
    ),
    "collective-inputs-unread": Wording(
        "The difference came through a collective, and the traces lack what "
        "{ranks:ranks} put into it",
        "Copy every node's rank files into the trace's directory, or record again.",
    ),
    "collective-differs-on-some-ranks": Wording(
        _EQUAL_INPUTS + " on {ranks:ranks} alone. Another order of summation would change it on "
        "every rank",
        "Check the device and network link of {ranks:ranks}, and any hook that handles the result.",
    ),
    "buckets-differ": Wording(
        _EQUAL_INPUTS + ". The runs laid their gradients out in different buckets{change:aside}, "
        "which changes the order of the sum. DDP re-sorts its buckets after a run's first step, so "
        "a resumed run differs there",
        "Give both runs the same bucket size, and keep DDP from re-sorting its buckets.",
        "model = DistributedDataParallel(model, find_unused_parameters=True)",
    ),
    "collective-differs": Wording(
        _EQUAL_INPUTS + ". The likely reason is another order of summation",
        "Pin the algorithm, and keep the world size, the message sizes and each rank's node alike.",
        "export NCCL_ALGO=Ring NCCL_NVLS_ENABLE=0",
    ),
    ("collective-differs", "settings"): Wording(_EQUAL_INPUTS + ". {settings:whole_keys}"),
    "ops-not-recorded": Wording(
        "Finding the op takes a kernel-level recording of this step from both runs",
        "{again.sentence}",
        "{again.snippet}",
    ),
    ("ops-not-recorded", "is_in_loss"): Wording(
        "{text}. Suspect the labels, or the code that computes the loss"
    ),
    "older-input-differs": Wording(
        "An input of {record} is older than this step, and differs",
        "Mark that tensor, so that it is compared where it is made.",
        'run.mark("suspect", tensor)  # in every step',
    ),
    "python-values-not-recorded": Wording(
        "A tensor made from Python or NumPy values at {record.source} differs",
        "Code outside torch is not recorded. Mark what goes into it, to compare that too.",
        'run.mark("suspect", value)',
    ),
    "result-differs": Wording(
        "The traces show that {record} differs, but not why",
        "Replay this step: an op that differs from its own replay is not deterministic.",
        "{replay.snippet}",
    ),
    "not-a-race": Wording("It is not known to race on this device, at this size and thread count"),
    ("not-a-race", "is_deterministic"): Wording(
        "It ran under deterministic mode, so no race is assumed"
    ),
    "other-settings-differ": Wording("These differ too, and may change bits: {keys:few}"),
}
