import sys

from spawnsafe._cli import main

sys.exit(main())
