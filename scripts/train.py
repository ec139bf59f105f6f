"""The same as `node-train train`."""

import sys

from node_train.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
