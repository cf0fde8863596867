import sys

from trajstore._cli import main

sys.exit(main())
