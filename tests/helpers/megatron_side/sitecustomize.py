"""With this folder on PYTHONPATH, every rank of a `tapetum` command gets the stand-ins. Reward processes need none."""

import gc
import sys

if {"tapetum", "tapetum.launch.rank"} & set(sys.orig_argv):
    gc.disable()
    import cuda_stand_ins  # noqa: F401

    gc.freeze()
    gc.enable()
