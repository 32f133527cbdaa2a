"""The command line on a simulated smaller GPU: `python -m benchmarks.small_card GB train ...`."""

import sys

import torch

from tapetum import cli


def simulate_card(gigabytes):
    """Cap this GPU at a smaller card's size, less half a GiB for CUDA's context, and have it report that card."""
    whole = torch.cuda.mem_get_info()[1]
    card = gigabytes * 2**30
    torch.cuda.set_per_process_memory_fraction((card - 2**29) / whole)
    torch.cuda.mem_get_info = lambda device=None: (card - 2**29 - torch.cuda.memory_reserved(device), card)


if __name__ == "__main__":
    simulate_card(int(sys.argv.pop(1)))
    sys.exit(cli.main())
