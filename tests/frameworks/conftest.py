import socket

import pytest


@pytest.fixture
def port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def opted_in(programs, port):
    """Runs a program that never names spawnsafe, with SPAWNSAFE=1 and no fork fallback.

    With `stock_says`, it is first run without, and must fail with those words.
    """

    def run(source, stock_says=None, **variables):
        assert "spawnsafe" not in source
        variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "OMP_NUM_THREADS": "1", **variables}
        if stock_says:
            stock = programs.python(programs.write("main.py", source), env=variables)
            assert stock.code != 0 and stock_says in stock.err, stock.err
        return programs.script(source, env={"SPAWNSAFE": "1", "SPAWNSAFE_FORK": "never", **variables})

    return run
