"""Chooses by the options, and refuses to be registered twice."""

import options

assert "wide" not in options.MODELS
options.MODELS.append("wide")


class Layers(list if options.Paths.run == "default" else dict):
    pass
