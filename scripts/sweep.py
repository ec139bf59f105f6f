"""The same as `node-train sweep`."""

import sys

from node_train.cli import main

if __name__ == "__main__":
    main(["sweep", *sys.argv[1:]])
