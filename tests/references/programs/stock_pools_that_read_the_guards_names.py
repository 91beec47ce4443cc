import decimal
import logging
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import options
import tools

CONNECTION, OWN, SEEN = None, {}, []


def connect():
    global CONNECTION
    CONNECTION, OWN["device"] = "open", 3
    SEEN.append("initialized")


def describe(value):
    return value * options.CONFIG["rate"] + offset, CONNECTION, OWN, SEEN, logging.root.level


if __name__ == "__main__":
    options.CONFIG["rate"], offset, OWN["name"] = 2, decimal.Decimal(10), "job"
    logging.basicConfig(level=logging.INFO)
    context = multiprocessing.get_context(tools.STOCK_METHOD)
    with context.Pool(1, connect, maxtasksperchild=2) as pool:
        print(pool.map(describe, range(3), chunksize=1))
    with ProcessPoolExecutor(1, context) as pool:
        print(pool.submit(describe, 4).result())
