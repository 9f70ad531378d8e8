"""Run a GPT-2 script with one bit flipped inside one block's MLP: BLOCK STEP SCRIPT."""

import ctypes
import itertools
import runpy
import sys

from transformers.models.gpt2.modeling_gpt2 import GPT2Block

block, step, script = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
calls = itertools.count()
build = GPT2Block.__init__


def build_with_fault(self, config, layer_idx=None):
    build(self, config, layer_idx)
    if layer_idx != block:
        return
    forward = self.mlp.c_fc.forward

    def faulty(x):
        output = forward(x)
        if next(calls) == step:
            ctypes.c_uint32.from_address(output.data_ptr()).value ^= 1 << 20
        return output

    self.mlp.c_fc.forward = faulty


GPT2Block.__init__ = build_with_fault
sys.argv = [script]
runpy.run_path(script, run_name="__main__")
