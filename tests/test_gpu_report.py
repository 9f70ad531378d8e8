"""The command that checks a GPU node, as far as a machine without one can check it."""

import ctypes.util
import os
import socket
import subprocess
import sys
from collections import Counter
from importlib import import_module
from pathlib import Path

import pytest
import zstandard

from benchmarks.gpu import coverage_lines
from tests.gpu import report

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="GPU nodes run Linux")


def command(*arguments, **variables):
    line = [sys.executable, report.__file__, *arguments]
    return subprocess.run(line, capture_output=True, text=True, env=os.environ | variables)


def test_every_file_of_gpu_tests_is_a_part():
    files = {f"tests/gpu/{path.name}" for path in Path(report.__file__).parent.glob("test_*.py")}
    assert files == {part[-1] for part in report.PARTS.values() if "pytest" in part}


@pytest.mark.parametrize(
    ("code", "output", "outcome"),
    [
        (0, "=== 5 skipped in 0.1s ===", "5 skipped"),
        (
            1,
            "= FAILURES =\n= 1 failed, 2 passed in 70.0s (0:01:10) =",
            "FAILED: 1 failed, 2 passed",
        ),
        (-11, "Segmentation fault", "FAILED"),
        (None, "=== 2 passed in 540.1s ===", "STOPPED: 2 passed"),
    ],
)
def test_an_outcome_says_what_happened(code, output, outcome):
    assert report.Result(code, 0, output).outcome == outcome


def test_a_part_that_hangs_is_ended_and_its_output_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "GRACE", 0.1)
    code = "import signal, time; signal.signal(2, signal.SIG_IGN); print('so far'); time.sleep(99)"
    result = report.run(["-ISuc", code], tmp_path, os.environ, seconds=1)
    assert (result.outcome, result.output) == ("STOPPED", "so far\n")


def test_a_report_names_neither_the_node_nor_the_home_folder(tmp_path):
    text = f"{socket.gethostname()}:42 read {Path.home()}/data in {tmp_path}"
    assert report.anonymous(text, tmp_path) == "HOST:42 read ~/data in ."


def test_an_earlier_report_is_not_overwritten(tmp_path):
    (path := tmp_path / "report.md").write_text("earlier")
    done = command("-o", path)
    assert (done.returncode, path.read_text()) == (2, "earlier") and "exists" in done.stderr


@pytest.mark.skipif(not ctypes.util.find_library("zstd"), reason="needs the system's libzstd")
def test_the_systems_zstd_writes_and_checks_the_same_frames():
    system, data = import_module("tests.gpu.system_zstd.zstandard"), bytes(range(256)) * 99
    frame = system.ZstdCompressor(level=3, write_checksum=True).compress(data)
    assert (
        zstandard.decompress(frame) == data and zstandard.get_frame_parameters(frame).has_checksum
    )
    assert system.ZstdDecompressor().decompress(zstandard.compress(data), False) == data
    for damaged in frame[:-1] + bytes([frame[-1] ^ 1]), b"no frame":
        with pytest.raises(system.ZstdError):
            system.ZstdDecompressor().decompress(damaged, False)


def test_coverage_counts_each_launch_once():
    profiled = [("gemm", 40.0), ("gemm", 40.0), ("add", 10.0), ("add", 10.0)]
    share, missed = coverage_lines(profiled, Counter(gemm=5, add=1, other=3))
    assert "3 of the profiler's 4" in share and "75.0%" in share and "90.0% of their time" in share
    assert missed.strip() == "missed 1 of add"


@pytest.mark.slow
def test_a_rehearsal_runs_and_says_that_it_is_one(tmp_path):
    done = command("-o", tmp_path / "report.md", "--rehearse", "--only", "training", "short-step")
    text = (tmp_path / "report.md").read_text()
    assert done.returncode == 0, text
    assert report.REHEARSAL in text and "| ranks | not run |" in text
    assert "test_recording_changes_no_bit_and_reruns_match[kernel] PASSED" in text
    assert "--every 20" in text and "target 1.6x" in text
