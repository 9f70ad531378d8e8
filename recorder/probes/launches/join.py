"""Find the range of host time that launched each device kernel, in a profiler's chrome trace."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tracetui.trace.records import Launch

OWN_PREFIX = "tracetui_"
_LAUNCH_CALLS = ("cuda_runtime", "cuda_driver")  # ROCm's calls are filed under these too

Event = Mapping[str, Any]


def join(
    events: Iterable[Event], is_range: Callable[[Event], bool]
) -> list[tuple[Event, tuple[Launch, ...]]]:
    """Each range that launched kernels, with those kernels in launch order.

    A kernel shares its `correlation` with the call that launched it, and belongs to the innermost
    range around that call on the same thread. (`External id` is wrong in some traces.)
    """
    kernels: dict[object, list[Event]] = {}
    threads: dict[tuple[object, object], list[Event]] = {}
    for event in events:
        if event.get("ph") != "X":
            continue
        if event.get("cat") == "kernel":
            if _correlation(event) is not None and not _is_ours(event):
                kernels.setdefault(_correlation(event), []).append(event)
        elif _is_call(event) or is_range(event) or _is_ours(event):
            threads.setdefault((event.get("pid"), event.get("tid")), []).append(event)

    found: dict[int, tuple[Event, list[Event]]] = {}
    for timeline in threads.values():
        around: list[Event] = []
        for event in sorted(timeline, key=lambda each: (each["ts"], _is_call(each), -each["dur"])):
            while around and around[-1]["ts"] + around[-1]["dur"] < event["ts"]:
                around.pop()
            if not _is_call(event):
                around.append(event)
            elif around and _correlation(event) in kernels:
                # One call launches many kernels when it replays a graph.
                launched = sorted(kernels.pop(_correlation(event)), key=lambda each: each["ts"])
                found.setdefault(id(around[-1]), (around[-1], []))[1].extend(launched)
    return [
        (owner, tuple(map(_launch, launched)))
        for owner, launched in found.values()
        if not _is_ours(owner)
    ]


def _is_ours(event: Event) -> bool:
    """A kernel of the recorder's, or a range that holds only such kernels."""
    return str(event.get("name")).startswith(OWN_PREFIX)


def _is_call(event: Event) -> bool:
    return event.get("cat") in _LAUNCH_CALLS


def _correlation(event: Event) -> object:
    return event.get("args", {}).get("correlation")


def _launch(kernel: Event) -> Launch:
    args = kernel["args"]
    grid, block = tuple(args.get("grid", ())), tuple(args.get("block", ()))
    return Launch(kernel["name"], grid, block, args.get("stream"))
