"""Is imported only for its effect on a library."""

import numpy

numpy.sctypeDict["pixel"] = numpy.uint8
