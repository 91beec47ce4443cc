"""A small process that outlives the parent, to stop a launch whose parent was killed.

It is run as a script and imports next to nothing until it is needed, which is almost never. A signal on
the parent's death would not do: it reaches no descendant, and comes as well when a starting thread ends.
"""

import os
import select
import signal
import sys


def main(parent: str, mark: str, grace_period: str, folder: str, *path: str) -> None:
    # A scheduler may signal every process of the job, whatever its session.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    ranks = b""
    # The pipe alone is not enough, since the parent's forked children keep it open.
    while os.getppid() == int(parent):
        if select.select([0], [], [], 0.2)[0]:
            if not (more := os.read(0, 1 << 16)):
                break
            ranks += more
    while select.select([0], [], [], 0)[0] and (more := os.read(0, 1 << 16)):
        ranks += more
    sys.path[:] = path
    _clean_up(ranks.decode().splitlines(), int(mark), float(grace_period), folder)


def _clean_up(ranks: list[str], mark: int, grace_period: float, folder: str) -> None:
    import contextlib
    import time

    import psutil

    from spawnsafe._ranks.custody import family, leftovers

    processes = []
    for pid, born in map(str.split, ranks):
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(int(pid))
            if abs(process.create_time() - float(born)) < 2:  # or else the id has been used again
                processes.append(process)
    stopped = family.stop(processes, mark, grace_period, inquire_at=folder)
    time.sleep(0.3)  # multiprocessing's tracker removes semaphores now, and complains if it finds one gone
    leftovers.remove(folder, stopped, tell_tracker=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
