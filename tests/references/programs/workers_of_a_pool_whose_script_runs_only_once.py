import os

import tools

assert not os.path.exists("run"), "this experiment exists already"
os.mkdir("run")


def task(number):
    return os.listdir("run"), number


if __name__ == "__main__":
    with tools.context().Pool(2) as pool:
        print(*pool.map(task, range(2)), sep="\n")
