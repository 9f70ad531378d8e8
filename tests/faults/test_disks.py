"""Trouble with the trace's place costs one message, and neither a bit nor another trace."""

import pytest

from tests.training import summary_of
from tracetui.trace.metadata import EndKind

SCRIPT = """
expected = weights(train(steps={steps}))
torch.manual_seed(0)
def fault():
    {fault}
{before}
with recorder.record({path!r}):
    model = train(steps={steps}, before_step=lambda step: step == 3 and fault())
assert weights(model) == expected
print("same bits")
"""


def run(start, fault="pass", before="", steps=6, path="a.trace"):
    job = start(SCRIPT.format(fault=fault, before=before, steps=steps, path=path))
    assert (job.wait(), job.out) == (0, "same bits\n"), job.err
    return job


def only_warning(job):
    (warning,) = job.err.splitlines()
    return warning


def test_a_full_disk(start):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))"
    job = run(start, limit, steps=200)
    assert "training goes on" in only_warning(job) and "a.trace: cannot be written" in job.err
    assert summary_of(job.trace, job.trace).verdict == "inconclusive"


def test_a_directory_deleted_in_mid_run_is_reported_before_the_end(start):
    fault = "import shutil; shutil.rmtree('out'); time.sleep(1.5)"
    job = run(start, fault, steps=100, path="out/a.trace")
    assert "deleted during the run" in only_warning(job)
    assert "step 100" not in job.err
    assert not (job.trace.parent / "out").exists()


def test_a_read_only_directory_is_refused_before_the_first_step(start):
    job = start("""
    os.mkdir("out", 0o555)
    os.chmod(".", 0o755)
    recording = recorder.record("out/a.trace")
    import recorder.lifecycle
    if os.geteuid() == 0:
        os.setuid(65534)
    try:
        with recording:
            print("ran")
    except Exception as error:
        print(error)
    """)
    assert job.wait() == 0
    (message,) = job.out.splitlines()
    assert "a.trace: cannot be written" in message


def test_a_second_job_on_one_path_is_refused_and_the_first_is_whole(start):
    before = """
import multiprocessing
def meanwhile(work):
    other = multiprocessing.get_context("fork").Process(target=work)
    other.start()
    other.join()
def second():
    try:
        with recorder.record("a.trace"):
            train()
    except Exception as error:
        print(error, file=sys.stderr)
    """
    job = run(start, "meanwhile(second)", before)
    assert "holds another job's trace" in only_warning(job)
    assert summary_of(job.trace, job.trace).verdict == "identical"


def test_of_jobs_that_start_at_once_on_one_path_one_records(start):
    job = start("""
    import multiprocessing
    context = multiprocessing.get_context("fork")
    gate = context.Barrier(3)
    def work():
        with recorder.record("a.trace"):
            gate.wait()
            train()
    jobs = [context.Process(target=work) for _ in range(3)]
    for method in "start", "join":
        for each in jobs:
            getattr(each, method)()
    """)
    assert job.wait() == 0
    assert job.err.count("--force") == len(job.err.splitlines()) == 2
    assert (job.rank().damage, len(job.rank().index)) == ([], 6)
    assert [file.name for file in job.trace.parent.glob("a.trace*")] == ["a.trace"]


def test_forks_that_train_exit_or_are_terminated_leave_the_trace_alone(start):
    before = """
import warnings
warnings.simplefilter("ignore", DeprecationWarning)
def fork(then):
    if not (child := os.fork()):
        then()
        sys.exit()
    return child
def forks():
    assert os.waitpid(fork(train), 0)[1] == 0
    os.kill(child := fork(lambda: time.sleep(600)), signal.SIGTERM)
    assert os.waitpid(child, 0)[1] == signal.SIGTERM
    """
    job, plain = run(start, "forks()", before), run(start)
    assert (job.err, job.rank().damage) == ("", [])
    assert summary_of(f"{job.trace}@1", plain.trace).verdict == "identical"
    assert summary_of(job.trace, plain.trace).verdict == "inconclusive"  # the fork's is one more


def test_threads_that_run_models_of_their_own_change_nothing(start):
    before = """
side, done = torch.nn.Sequential(torch.nn.Tanh()), threading.Event()
def serve():
    while threading.main_thread().is_alive():
        side(torch.ones(3, requires_grad=True)).sum().backward()
        done.set()
        time.sleep(0.001)
def threads():
    for _ in range(2):
        threading.Thread(target=serve).start()
    done.wait()
    """
    job, plain = run(start, "threads()", before), run(start)
    assert len(job.err.splitlines()) <= 1
    assert summary_of(job.trace, plain.trace).verdict == "identical"


SLOW_DISK = """
from recorder.output import sink
from tracetui.store.encoding import chunks
from tracetui.store.writing import worker
worker._QUEUE_WEIGHT, worker._PATIENCE_SECONDS, sink.SLOW_DISK_SECONDS = 500, {patience}, 0.2
def slow_down():
    write = chunks.ChunkSink._write
    chunks.ChunkSink._write = lambda *arguments: (time.sleep({delay}), write(*arguments))
"""


@pytest.mark.slow
def test_a_slow_disk_holds_training_back_says_so_and_drops_nothing(start):
    job = run(start, "slow_down()", SLOW_DISK.format(patience=120, delay=0.3), steps=300)
    assert "nothing is dropped" in only_warning(job)
    rank = job.rank()
    assert (rank.ending.kind, rank.damage, len(rank.index)) == (EndKind.FINISHED, [], 300)


@pytest.mark.slow
def test_a_disk_that_never_answers_is_given_up(start):
    job = run(start, "slow_down()", SLOW_DISK.format(patience=1, delay=600), steps=300)
    assert "the disk has taken nothing" in only_warning(job)
    assert summary_of(job.trace, job.trace).verdict == "inconclusive"
