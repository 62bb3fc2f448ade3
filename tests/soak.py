"""Mixed ops and 2,000 random jobs, every result checked: `python tests/soak.py [OPS]`."""

import sys
import time

from jobs import job


def follow(name, members):
    """Shows the members' lines as they come, until all have ended."""
    shown = [0] * len(members)
    while True:
        have_ended = all(member.process.poll() is not None for member in members)
        for index, member in enumerate(members):
            lines = member.output.split("\n")[:-1]
            for line in lines[shown[index] :]:
                print(f"{name}: {line}", flush=True)
            shown[index] = len(lines)
        if have_ended:
            return
        time.sleep(1)


def main(ops="1000000"):
    for name, shape in ("8 ranks", {"devices": 8}), ("2 processes", {"processes": 2}):
        with job("soak", "run", ops, **shape) as members:
            follow(name, members)
            if any(member.process.returncode for member in members):
                sys.exit(1)
    for index, (processes, devices) in enumerate([(2, 1), (2, 2), (3, 1), (2, 1)]):
        with job(
            "random_jobs", "run", 500 * index, 500, processes=processes, devices=devices
        ) as members:
            follow(f"{processes} processes of {devices}", members)
            if any(member.process.returncode for member in members):
                sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
