"""Dies during a transaction that has already changed log.db."""

import os
import sqlite3

connection = sqlite3.connect("log.db")
connection.execute("PRAGMA cache_size = 1")  # So that changed pages are written at once.
connection.execute("UPDATE log SET state = 'lost'")
os._exit(0)
