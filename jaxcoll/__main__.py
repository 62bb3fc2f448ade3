import sys

from jaxcoll._src.cli.commands import main

sys.exit(main())
