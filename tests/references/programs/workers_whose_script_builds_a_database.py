import contextlib
import pathlib
import sqlite3

import tools
from torch.utils.data import DataLoader


def execute(statement):
    with contextlib.closing(sqlite3.connect("rows.db", isolation_level=None)) as database:
        return database.execute(statement).fetchall()


pathlib.Path("rows.db").unlink(missing_ok=True)
execute("create table if not exists rows (name)")
execute("insert into rows values ('at the top')")


def collate(_):
    return execute("select * from rows")


if __name__ == "__main__":
    execute("insert into rows values ('in main')")
    print(list(DataLoader(range(1), num_workers=1, collate_fn=collate, multiprocessing_context=tools.context())))
    print(collate(None))
