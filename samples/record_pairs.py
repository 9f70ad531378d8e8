"""Record the pairs in samples/traces/ again, with the tracetui of this Python."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

SAMPLES = Path(__file__).absolute().parent
SCRIPT = "train_gpt.py"

# The level of each pair, and the fault of its side B.
PAIRS = {
    "identical": ("layer", "none"),
    "bit-flip": ("kernel", "bit-flip"),
    "healed": ("layer", "healed"),
    "rng": ("layer", "rng"),
    "lr": ("layer", "lr"),
    "batch": ("step", "batch"),
}

# A trace holds its host's name, and its user's in the path of a cache. These are published.
ANONYMOUS_HOST = """\
import platform, socket
socket.gethostname = platform.node = lambda: "sample"
"""


def tracetui(folder, *arguments):
    search = os.pathsep.join([str(Path(sys.executable).parent), os.defpath])
    environment = {"PATH": search, "USER": "sample", "PYTHONPATH": str(folder / "site")}
    command = [sys.executable, "-m", "tracetui", *arguments]
    return subprocess.check_output(command, cwd=folder, env=environment, text=True)


def record(folder, level, fault):
    trace = f"{level}-{fault}.trace"
    command = [Path(sys.executable).name, SCRIPT, "--fault", fault]
    tracetui(folder, "record", "-o", trace, "--level", level, "--force", "--", *command)
    dump = tracetui(folder, "dump", trace)
    for private in (folder, SAMPLES.parent, Path.home(), sys.prefix, sys.base_prefix):
        if str(private) in dump:
            sys.exit(f"the trace holds a path of this machine: {private}")
    return folder / trace


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(PAIRS)} (default: all)")
    names = parser.parse_args().names or list(PAIRS)
    if unknown := set(names) - set(PAIRS):
        parser.error(f"there is no pair {', '.join(sorted(unknown))}")

    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        shutil.copy(SAMPLES / SCRIPT, folder)
        (folder / "site").mkdir()
        (folder / "site" / "sitecustomize.py").write_text(ANONYMOUS_HOST)
        for name in names:
            level, fault = PAIRS[name]
            pair = SAMPLES / "traces" / name
            pair.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(record(folder, level, "none"), pair / "a.trace")
            shutil.copyfile(record(folder, level, fault), pair / "b.trace")


if __name__ == "__main__":
    main()
