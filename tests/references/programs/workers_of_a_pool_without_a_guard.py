import threading

import tools

context = tools.context()
LOCK, COUNT = threading.Lock(), context.Value("i", 0)


def task(number):
    with LOCK, COUNT.get_lock():
        COUNT.value += number


with context.Pool(2) as pool:
    print(pool.map(task, range(5)), COUNT.value, sep="\n")
