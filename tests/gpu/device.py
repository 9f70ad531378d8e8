"""The device that the GPU tests run on: CUDA, or the CPU in a rehearsal."""

import os

DEVICE = os.environ.get("TRACETUI_TEST_DEVICE", "cuda")
IS_REHEARSAL = DEVICE == "cpu"
