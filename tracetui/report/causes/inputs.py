"""The wording of evidence about what a step is fed: data, random draws and Python's numbers."""

from .templates import Wording, WordingTable

SORT_SETS = "names = sorted(set(names))  # or set PYTHONHASHSEED=0"
SAVE_GENERATORS = """\
checkpoint["rng"] = recorder.rng_state()  # when saving
recorder.set_rng_state(checkpoint["rng"])  # on resume"""
_RESTORE = SAVE_GENERATORS + ", last before the first step"
_SAVE_OWN = """\
checkpoint["rng"] = recorder.rng_state({{"own": generator}})  # when saving
recorder.set_rng_state(checkpoint["rng"], {{"own": generator}})  # on resume"""
_SKIP_AHEAD = "batches = itertools.islice(loader, done, None)  # `done` comes from the checkpoint"
_OWN_LOADER = "loader = DataLoader(dataset, generator=torch.Generator().manual_seed(0))"
_SEED_OWN = "generator = torch.Generator().manual_seed(0)"
_SEED_OBJECT = "rng = np.random.default_rng(0)  # or random.Random(0)"
_SAME_OR_SEEDED = "Give both runs the same constants, and every generator object a seed."
_FORK = "with torch.random.fork_rng():\n    "
_FROM_TORCH = " drew from torch's generator, whose state differs"

WORDING: WordingTable = {
    "batch-differs": Wording("The batch from {record} differs in {differing:listed}"),
    ("batch-differs", "equal"): Wording("{text}, and not in {equal:listed}"),
    "input-differs": Wording("The data differs where it goes into {record}"),
    "preprocessing-in-one-run": Wording("The data differs, and only {side} made it with {record}"),
    "labels-differ": Wording("The target of {record} differs"),
    "outputs-equal": Wording("The model's results are equal, so suspect the labels"),
    "batch-sizes-differ": Wording(
        "The batch size differs: {record} has {a:type} in A and {b:type} in B",
        "Use the same batch size, `drop_last` and gradient accumulation in both runs.",
        "batch_size = {a.slot.shape[0]}",
    ),
    "batch-of-another-step": Wording(
        "{restored}'s data here is {original}'s of step {step}: the order differs",
        "Seed the sampler, and let no other code take batches from its iterator.",
        _OWN_LOADER,
    ),
    ("batch-of-another-step", "resumed"): Wording(
        "{restored}'s data here is {original}'s of step {step}: the sampler's place was "
        "not restored",
        "Save the epoch and the place in it, and restore both.",
        _SKIP_AHEAD,
    ),
    ("batch-of-another-step", "has_sampler"): Wording(
        snippet="sampler.set_epoch(epoch)  # the same epoch in both runs\n" + _SKIP_AHEAD
    ),
    "epoch-order-lost": Wording(
        "{restored} resumes {done:batches} into an epoch, and the likely cause is that it shuffles "
        "that epoch anew. The order is drawn as an epoch begins, so a generator's state from the "
        "middle of it does not bring it back",
        "Seed the shuffle from the epoch, in both runs.",
        "generator = torch.Generator()  # pass it to the DataLoader, or to its sampler\n"
        "generator.manual_seed(epoch)  # before each epoch",
    ),
    ("epoch-order-lost", "has_sampler"): Wording(
        "{restored} resumes {done:batches} into an epoch, and its order differs. Suspect the "
        "sampler's epoch or seed",
        "Give the sampler the same epoch and seed in both runs.",
        "sampler.set_epoch(epoch)  # before each epoch",
    ),
    ("epoch-order-lost", "may_start_over"): Wording(
        fix="{fix} Then skip the batches that are done, if the script does not.",
        snippet="{snippet}\n" + _SKIP_AHEAD,
    ),
    "data-of-another-step": Wording(
        "{restored}'s data here is {original}'s of step {step}: the order differs",
        "Go through the data in the same order in both runs.",
        "print(index)  # or whatever chooses each batch, and compare the two",
    ),
    ("data-of-another-step", "resumed"): Wording(
        "{restored}'s data here is {original}'s of step {step}: its place was not restored",
        "Save whatever chooses each batch, such as a counter, and restore it.",
        'checkpoint["position"] = position  # when saving\n'
        'position = checkpoint["position"]  # on resume',
    ),
    ("data-of-another-step", "is_drawn"): Wording(
        "{restored}'s data here is {original}'s of step {step}", "", ""
    ),
    "no-forward-pass": Wording(
        "{side} ran no forward pass in this step, as when its batches have run out",
        "Give each rank the same number of batches in both runs.",
        "print(len(loader))",
    ),
    "argument-is-steady": Wording(
        "Each run keeps its value from step to step, so suspect a setting of the preprocessing",
        "Give both runs the same value.",
        "# {record.source}: {change:slot} = {change[0]:shown}, in both runs",
    ),
    "generator-in-use": Wording(
        "The likely source is {generator:generator}, which is in use and differs"
    ),
    ("generator-in-use", "seeds_the_loader"): Wording(
        "The likely source is {generator:generator}, which seeds shuffling and workers and differs"
    ),
    "loaders-differ": Wording(
        "The loaders differ: {settings:two_settings}",
        "Build the DataLoader alike in both runs.",
        "{settings:loader}",
    ),
    ("loaders-differ", "workers"): Wording("{text}. Each worker has generators of its own"),
    "preprocessing-branch": Wording(
        "Suspect other code, or a branch or a size that follows the data",
        "Prepare the data with the same code, from the same samples, in both runs.",
        "# {record.source}: take the same branch in both runs",
    ),
    "hash-seed-differs": Wording(
        "{setting}, which changes the order of a set of strings",
        "Sort every set before its order is used.",
        SORT_SETS,
    ),
    "op-drew-differently": Wording("{record}" + _FROM_TORCH),
    ("op-drew-differently", "has_own_generator"): Wording(
        "{record} drew from a `torch.Generator` whose state differs"
    ),
    ("op-drew-differently", "is_seed_drawn"): Wording(
        "{record} took its seed from torch's generator, whose state differs"
    ),
    ("op-drew-differently", "is_recomputed"): Wording("{record} drew other numbers"),
    ("op-drew-differently", "is_before_origin"): Wording("Before that, {text}"),
    "module-drew-differently": Wording("{module:module}" + _FROM_TORCH),
    "step-drew-differently": Wording("The step" + _FROM_TORCH),
    "follows-a-draw": Wording("An argument differs in {record}"),
    ("follows-a-draw", "side"): Wording("Only {side} ran {record}"),
    "follows-python-draw": Wording("{record} gave another result"),
    ("follows-python-draw", "argument"): Wording(
        "{record} got {argument[0]:shown} and {argument[1]:shown} as {argument:slot}"
    ),
    ("follows-python-draw", "side"): Wording("Only {side} ran {record}"),
    ("follows-python-draw", "generator"): Wording(
        "{text}, and the step drew from {generator:generator}, whose state differs"
    ),
    "recomputation-drew-anew": Wording(
        "The forward passes drew alike, and their recomputation in backward did not",
        "Let activation checkpointing rewind the generator in both runs.",
        "checkpoint(block, x, use_reentrant=False, preserve_rng_state=True)",
    ),
    "own-generator-in-one-run": Wording(
        "Only {side} passes one; the other uses the default generator",
        "Pass the same generator in both runs.",
        _SEED_OWN,
    ),
    "own-generator-seeds-differ": Wording(
        "Its seed is {a} in A and {b} in B",
        "Seed it from constants: not from the time, a process id or `hash()` of a string.",
        _SEED_OWN,
    ),
    ("own-generator-seeds-differ", "resumed"): Wording(
        fix="Restore whatever its seed is made from, such as the epoch. If it is seeded only once, "
        "restore the generator itself.",
        snippet='checkpoint["epoch"] = epoch  # when saving\n'
        'epoch = checkpoint["epoch"]  # on resume',
    ),
    "own-generator-advanced": Wording(
        "The seeds are equal, so one run drew more from it earlier",
        "Give each use a generator of its own.",
        _SEED_OWN,
    ),
    ("own-generator-advanced", "resumed"): Wording(
        "The seeds are equal, so {restored} did not restore its state",
        "Save the generator in the checkpoint.",
        _SAVE_OWN,
    ),
    ("own-generator-advanced", "draw"): Wording(
        "The seeds are equal, and only {side} drew from it in {draw}",
        "Give that code a generator of its own.",
        _SEED_OWN,
    ),
    "generator-advanced": Wording(
        "It was equal as step {equal_at} began, and one run then drew more from it, or seeded it "
        "again",
        "Give that code a generator of its own.",
        "own = {generator:own}",
    ),
    ("generator-advanced", "is_torch"): Wording(
        fix="Keep other code off this generator. To find the line: {again.sentence}",
        snippet="{again.snippet}",
    ),
    "extra-draw": Wording(
        "Before the first step,",
        "Fork the generator around {draw:code}, or give it a `torch.Generator` of its own.",
        _FORK + "...  # {draw:code}",
    ),
    ("extra-draw", "equal_at"): Wording("It was equal as step {equal_at} began. Then"),
    ("extra-draw", "side"): Wording("{text} only {side} drew from it, in {draw}"),
    ("extra-draw", "draw_in_a"): Wording("{text} A drew from it in {draw_in_a}, and B in {draw}"),
    ("extra-draw", "is_other_amount"): Wording(
        "{text} A drew from it in {draw}, and B another amount there"
    ),
    ("extra-draw", "training_dropout"): Wording(
        "{text}. {training_dropout:module} was in training mode in that pass",
        "Switch to eval mode for that pass, {training_dropout:module} included. If it is meant to "
        "draw, fork the generator around the pass with `torch.random.fork_rng()`.",
        "model.eval()\n...  # that pass\nmodel.train()",
    ),
    ("extra-draw", "is_loader"): Wording(
        fix="Give that DataLoader a generator of its own.", snippet=_OWN_LOADER
    ),
    ("extra-draw", "is_assumed"): Wording("{text}: each new iterator takes a seed from it"),
    "generator-set": Wording(
        "It was equal as step {steps[0]} began, and both runs ran the same random ops in "
        "{steps:steps}: one run seeded or set it, or another thread drew from it",
        "Seed once, alike in both runs. Code that must seed again can fork the generator.",
        _FORK + "torch.manual_seed(0)\n    ...",
    ),
    "generator-not-seeded-alike": Wording(
        "It was never seeded, or not alike: the runs began with different states",
        "Seed it alike in both runs, before anything is built.",
        "{generator:seeding}  # or recorder.deterministic(seed=0), which seeds them all",
    ),
    ("generator-not-seeded-alike", "unseeded"): Wording("It was never seeded in {unseeded:either}"),
    ("generator-not-seeded-alike", "seeds"): Wording("The seeds differ: {seeds}"),
    "generator-advanced-in-setup": Wording(
        "The seeds are equal, so one run drew more from it before the first step",
        "Build the same things in the same order, or fork the generator around the extra ones.",
        _FORK + "...",
    ),
    "draw-after-restore": Wording(
        "{restored} restored it, and then drew from it in {draw}",
        "Restore the generators after {draw.source}.",
        _RESTORE,
    ),
    ("draw-after-restore", "is_loader"): Wording(
        fix="Give the DataLoader a generator of its own, or restore after `iter(loader)`.",
        snippet=_OWN_LOADER,
    ),
    "generator-not-restored": Wording(
        "It differs from {restored}'s first step on: it was not restored",
        "Save every generator in the checkpoint, and restore them just before the loop.",
        _RESTORE,
    ),
    ("generator-not-restored", "may_have_drawn"): Wording(
        "{text}, or was drawn on afterwards, as a new DataLoader iterator does"
    ),
    ("generator-not-restored", "step"): Wording(
        "It was saved at another moment: {restored} starts from the state that {original} had at "
        "step {step}"
    ),
    ("generator-not-restored", "is_initial"): Wording(
        "It was not restored: {restored} starts from the state that {original} had at step {step}"
    ),
    ("generator-not-restored", "is_fixed_below"): Wording(fix="", snippet=""),
    "arguments-differ": Wording("In {record}, {changes:changes}"),
    "tensor-from-python": Wording(
        "A tensor made from Python or NumPy values at {record.source} differs"
    ),
    "argument-set-differently": Wording(
        fix="Give both runs the same value.",
        snippet="# {record:line}: {change:slot} = {change[0]:shown}, in both runs",
    ),
    ("argument-set-differently", "may_be_drawn"): Wording(
        "No other step holds this call, so it may be a constant, or come from a generator object "
        "or a clock",
        _SAME_OR_SEEDED + " To tell which, record several steps at this level.",
    ),
    ("argument-set-differently", "may_be_a_clock"): Wording(
        "No other step holds this call, so it may be a constant, or come from a clock",
        "Give both runs the same value. To tell which, record several steps at this level.",
    ),
    "may-follow-a-tensor": Wording(
        "It changes from step to step. It may be computed, with a constant that differs, from the "
        "number that was read at {read_by.source}, or come from a generator object or a clock",
        _SAME_OR_SEEDED,
        "# {record.source}: compute {change:slot} alike in both runs\n" + _SEED_OBJECT,
    ),
    ("may-follow-a-tensor", "lacks_objects"): Wording(
        "It changes from step to step. It may be computed, with a constant that differs, from the "
        "number that was read at {read_by.source}, or come from a clock",
        "Give both runs the same constants.",
        "# {record.source}: compute {change:slot} alike in both runs",
    ),
    "new-in-each-step": Wording(
        "{variation:phrase}, so suspect a generator object or a clock",
        "Give every generator object a seed, and compute nothing from the time.",
        _SEED_OBJECT,
    ),
    ("new-in-each-step", "equal_before"): Wording(
        "{variation:phrase}, and was equal before step {equal_before}. Suspect a generator object "
        "that one run drew more from",
        "Give each use a generator of its own.",
    ),
    ("new-in-each-step", "lacks_objects"): Wording(
        "{variation:phrase}, and the runs draw from no generator object, so suspect a clock or "
        "`os.urandom`",
        "Compute this value from the step and from seeded generators alone.",
        'run.mark("suspect", value)  # for what goes into it',
    ),
}
