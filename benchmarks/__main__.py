"""`kvcache bench`, from a checkout. The speed comparisons themselves ship in `kvcache/bench/`."""

import sys

from kvcache.cli import main

sys.argv.insert(1, "bench")
main()
