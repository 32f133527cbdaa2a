"""One of `parallel.processes`: `python -m tapetum.launch.rank FILE RANK`."""

import sys

from tapetum.errors import UserError, printable
from tapetum.utils.imports import quick_imports

if __name__ == "__main__":
    with quick_imports():
        from tapetum.launch.local import read_run
        from tapetum.launch.rpc import RankLost
        from tapetum.launch.run import run_rank

    with open(sys.argv[1], "rb") as file:
        settings, worlds = read_run(file)
    try:
        run_rank(settings, worlds[int(sys.argv[2])])
    except RankLost:
        sys.exit(2)
    except UserError as error:
        sys.exit(f"tapetum, rank {sys.argv[2]}: {printable(str(error))}")
