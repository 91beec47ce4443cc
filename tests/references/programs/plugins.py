import numpy

TABLE = numpy.zeros(100_000)


def look():
    return TABLE[-1]
