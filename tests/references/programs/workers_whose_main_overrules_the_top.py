import tools
import top_level


def task(_):
    return top_level.read(), __name__


if __name__ == "__main__":
    top_level.overrule()
    with tools.context().Pool(2) as pool:
        print(*pool.map(task, range(2)), sep="\n")
