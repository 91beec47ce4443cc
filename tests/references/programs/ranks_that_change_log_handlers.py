import logging
import pathlib

import tools

LOG = logging.getLogger("train")
LOG.addHandler(EARLY := logging.FileHandler("early.log"))


def main():
    LOG.addHandler(late := logging.FileHandler("late.log", "w"))

    def train(rank):
        if rank:
            LOG.removeHandler(late)
        else:
            EARLY.setLevel(logging.ERROR)
        LOG.warning("rank %d", rank)
        tools.report(rank, len(LOG.handlers))

    tools.launch(train)
    print([pathlib.Path(name).read_text() for name in ("early.log", "late.log")])


if __name__ == "__main__":
    main()
