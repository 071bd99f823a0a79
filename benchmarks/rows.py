"""Writes the rows of `compare.py`, even or ragged, for the benchmarks that take `--data`."""

import argparse
from pathlib import Path

from compare import windows
from measure import write_rows

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--ragged", action="store_true", help="as many tokens, in rows of random lengths")
    args = parser.parse_args()
    write_rows(args.out, windows(args.model, args.text, 64, 512, args.ragged))
