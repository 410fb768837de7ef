"""A file server's mount and an object store, both simulated on this machine. Tests use them too."""
