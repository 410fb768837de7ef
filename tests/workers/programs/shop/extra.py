"""Its import changes other modules' variables."""

from shop import idioms, settings

idioms.PLUGINS.append("extra")
settings.SCALE = 2


class Transform:
    pass
