import sys

from stapes.cli.main import main

sys.exit(main())
