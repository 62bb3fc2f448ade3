"""A long run of mixed ops, every result checked: `python tests/soak.py [OPS]`."""

import sys

from jobs import job


def main(ops="1000000"):
    for name, shape in ("8 ranks", {"devices": 8}), ("2 processes", {"processes": 2}):
        with job("soak", "run", ops, **shape) as members:
            for member in members:
                member.process.wait()
                print(f"{name}: {member.output}", end="", flush=True)
            if any(member.process.returncode for member in members):
                sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
