"""One of two nodes, each with a cache folder of its own. It writes down what it saw, with our callbacks and without."""

import json
import os
import sys
from pathlib import Path

from tests.ecosystem.support import callbacks, fit

if __name__ == "__main__":
    options = {"num_nodes": 2, "devices": 1, "strategy": "ddp", "num_sanity_val_steps": 0}
    seen = {kind: [fit(kind, *given, **options) for given in (callbacks(), ())] for kind in sys.argv[1:]}
    Path(f"node{os.environ['NODE_RANK']}.json").write_text(json.dumps(seen))
