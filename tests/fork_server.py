"""Imports torch once, then runs each `python` command that it is sent in a fork of itself.

A test that starts many training processes saves seconds on each. `fork_client.py` is the other
end. What Python and torch read only as they load, such as PYTHONHASHSEED, stays the server's,
a fork is in no process group of its client's, and it runs no C++ destructor of torch's as it exits:
tests of those things start a real `python`.
"""

import contextlib
import ctypes
import gc
import json
import os
import runpy
import select
import signal
import site
import socket
import sys
import threading

import numpy as np
import torch


def serve(listener):
    """Returns in a fork only, so that it ends as any Python process does."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
    while listener in select.select([listener, sys.stdin], [], [])[0]:  # until stdin closes
        connection, _ = listener.accept()
        if not os.fork():
            listener.close()
            return fork_for(connection)
        connection.close()
    os._exit(0)


def fork_for(connection):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    descriptors = socket.recv_fds(connection, 1, 3)[1]
    with connection.makefile("rb") as lines:
        request = json.loads(lines.readline())
    child = os.fork()
    for number, descriptor in enumerate(descriptors):
        if not child:
            os.dup2(descriptor, number)
        os.close(descriptor)
    if not child:
        connection.close()
        return request
    threading.Thread(target=kill_with_client, args=(connection, child)).start()
    with contextlib.suppress(OSError):
        connection.sendall(b"%d\n" % child)
        connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os._exit(0)


def kill_with_client(connection, child):
    with contextlib.suppress(OSError):
        connection.recv(1)
    with contextlib.suppress(ProcessLookupError):
        os.kill(child, signal.SIGKILL)


def start_as_python_does(request):
    os.setsid()
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.orig_argv = request["command"]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    np.random.seed()
    torch.seed()
    if threads := os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.modules.pop("sitecustomize", None)
    site.execsitecustomize()  # how `tracetui record` gets in


def skip_library_destructors():
    """Exit once Python has shut down: torch's C++ destructors are half of a short fork's cost."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # glibc, which passes the exit code to the latest handler first
        libc.on_exit(libc._exit, None)


def run(arguments):
    """Returns the script's globals."""
    first, *rest = arguments[1:] if arguments[0] == "-u" else arguments
    if first == "-m":
        sys.argv = rest
        sys.path.insert(0, os.getcwd())
        return runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    sys.argv = [first, *rest]
    sys.path.insert(0, os.path.dirname(os.path.abspath(first)))
    return runpy.run_path(os.path.abspath(first), run_name="__main__")


if __name__ == "__main__":
    sys.modules["triton"] = None  # once frozen below, it would list its objects as leaks on stderr
    import torch._dynamo  # the first optimizer would
    import torch.distributed.run

    import tracetui.report.comparison  # noqa: F401  (not `recorder`: how it gets in is under test)

    gc.freeze()  # or each fork's exit would walk, and so copy, all of torch
    skip_library_destructors()
    del sys.path[0]
    request = serve(socket.socket(fileno=int(sys.argv[1])))
    start_as_python_does(request)
    # Kept until the exit, as Python does: freeing DDP earlier can hang in gloo.
    script_globals = run(request["command"][1:])
