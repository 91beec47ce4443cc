import functools
import sqlite3

import hooked
import tools
from torch.utils.data import DataLoader


def collate(reader, database, batch):
    return hooked.seen(reader)


def keep(reader):
    global READER
    READER = reader


def task():
    return hooked.seen(READER)


if __name__ == "__main__":
    reader, context = hooked.set_up(), tools.context()
    sqlite3.connect("data.db").execute("create table samples (x)").connection.close()
    # With a database, each worker loads the dataset itself.
    for database in (None, sqlite3.connect("file:data.db?mode=ro", uri=True)):
        collate_fn = functools.partial(collate, reader, database)
        loader = DataLoader(range(2), num_workers=2, collate_fn=collate_fn, multiprocessing_context=context)
        print(*loader, *loader, sep="\n")
    with context.Pool(1, keep, [reader]) as pool:
        print(pool.apply(task))
    print(hooked.CALLS, hooked.HANDLES, reader.opened)
