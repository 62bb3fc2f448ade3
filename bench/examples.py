"""`python -m bench.examples` is another name for `python -m examples`."""

from examples import experts, halo, pipeline
from examples.__main__ import main

__all__ = ["experts", "halo", "pipeline"]

if __name__ == "__main__":
    main()
