"""Runs one suite in this process: `python -m bench.suites NAME SESSION_AS_JSON`."""

import importlib
import json
import sys

from bench.session import Session

if __name__ == "__main__":
    name, session = sys.argv[1:]
    importlib.import_module(f"bench.suites.{name}").run(Session(**json.loads(session)))
