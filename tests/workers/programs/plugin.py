"""Tests give this to ``-i`` under several names. No dataset imports it."""

import sys

vars(sys).setdefault("plugins", []).append(__name__)
