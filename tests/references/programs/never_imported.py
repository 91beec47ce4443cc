"""Only a worker imports this."""

from tables import RECORDS


def look():
    return RECORDS[-1]
