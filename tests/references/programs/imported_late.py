"""Can be imported only once the program has set its options."""

import tables


def count():
    return len(tables.LABELS)


COUNT = count()


class Sizes:
    size = tables.ARGUMENTS.size

    def __call__(self, _):
        return repr((self.size, COUNT))
