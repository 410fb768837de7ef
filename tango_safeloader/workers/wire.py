from tango_safeloader.workers.message_socket import MessageSocket, Selector, Topic  # noqa: F401
