import contextlib
import pathlib
import sqlite3

import tools
from torch.utils.data import DataLoader


def execute(statement):
    with contextlib.closing(sqlite3.connect("rows.db", isolation_level=None)) as database:
        return database.execute(statement).fetchall()


pathlib.Path("rows.db").unlink(missing_ok=True)
execute("drop table if exists rows")
execute("create table rows (name)")
execute("insert into rows values ('at the top')")
execute("update rows set name = 'renamed'")
KEPT = sqlite3.connect("rows.db", isolation_level=None)
KEPT.execute("insert into rows values ('kept')")
execute("delete from rows where name = 'in main'")


def collate(_):
    KEPT.execute("delete from rows where name = 'renamed'")
    KEPT.execute("insert into rows values ('kept')")
    return execute("select * from rows")


if __name__ == "__main__":
    execute("insert into rows values ('in main')")
    print(list(DataLoader(range(1), num_workers=1, collate_fn=collate, multiprocessing_context=tools.context())))
    print(collate(None))
