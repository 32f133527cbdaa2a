"""With this folder on PYTHONPATH, every rank of a `tapetum` command gets the stand-ins. Reward processes need none."""

import sys

if {"tapetum", "tapetum.launch.run"} & set(sys.orig_argv):
    import cuda_stand_ins  # noqa: F401
