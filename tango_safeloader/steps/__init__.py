"""The mixin, the checks made when a config is read, and the registered steps."""
