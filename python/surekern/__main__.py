import sys

from surekern._cli import main

sys.exit(main())
