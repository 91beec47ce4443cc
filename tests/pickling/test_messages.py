"""What goes through queues and pools under the opt-in. None of these programs imports torch."""

import pytest

ON = {"SPAWNSAFE": "1"}


@pytest.mark.linux
def test_a_spawn_changes_no_byte_that_a_forked_pool_gets(programs):
    programs.script(
        """
        import functools, multiprocessing

        class Table:
            asked = 0

            def __getstate__(self):
                Table.asked += 1

        if __name__ == "__main__":
            table, loads = Table(), []

            @functools.lru_cache
            def load(key):
                loads.append(key)
                return len(loads), type(table).__name__

            with multiprocessing.get_context("spawn").Pool(1) as spawned:
                assert spawned.apply(abs, (-1,)) == 1
                with multiprocessing.get_context("fork").Pool(1) as forked:
                    assert [count for count, _ in forked.map(load, [0, 0, 1, 1], chunksize=1)] == [1, 1, 2, 2]
            assert Table.asked == 0
        """,
        env=ON,
    )


def test_tasks_find_guarded_globals_and_name_their_culprits(programs):
    programs.script(
        """
        import multiprocessing, sqlite3, spawnsafe
        from concurrent.futures import ProcessPoolExecutor

        class Table:
            asked = 0

            def __getstate__(self):
                Table.asked += 1
                return {"rows": 5}

        def prepare():
            global own
            own = "the worker's"

        def shift(value):
            return value + offset + table.rows if value else database

        def mine():
            return own

        def culprits(call):
            try:
                call()
            except TypeError as error:
                return [culprit.path for culprit in error.report.culprits]

        if __name__ == "__main__":
            offset, own, table, database = 10, "the parent's", Table(), sqlite3.connect(":memory:")
            context, bad = multiprocessing.get_context("spawn"), {"feed": (x for x in ())}
            with context.Pool(1, prepare) as pool:
                assert pool.apply(shift, (1,)) == 16 and Table.asked == 1 and pool.apply(mine) == "the worker's"
                offset = 20
                assert pool.map(shift, [1, 2]) == [16, 17]  # a worker takes a global once
                assert culprits(lambda: pool.apply(shift, (bad,))) == ["args[0]['feed']"]
                assert culprits(lambda: pool.map(shift, [bad])) == ["items[0]['feed']"]
            with ProcessPoolExecutor(1, context) as executor:
                assert executor.submit(shift, 3).result() == 28
                assert culprits(executor.submit(shift, value=bad).result) == ["kwargs['value']['feed']"]
        """,
        env=ON,
    )


def test_a_worker_keeps_each_global_as_it_first_took_it(programs):
    programs.script("""
        import spawnsafe

        class Scale:
            def __call__(self):
                return self.factor

        def look():
            return scale(), table["factor"]

        if __name__ == "__main__":
            scale, table, seen = Scale(), {}, []
            with spawnsafe.get_context(inherit=False, warm=False).Pool(1) as pool:
                for scale.factor in (2, 3):
                    table["factor"] = scale.factor
                    seen.append(pool.apply(look))
            assert seen == [(2, 2), (2, 2)], seen
    """)
