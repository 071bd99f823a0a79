"""Several schemes in one command, against one command each."""

import argparse
import filecmp
import tempfile
from pathlib import Path

from compare import windows
from measure import BITPRESS, measure, write_rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, required=True, help="running text to calibrate on")
    parser.add_argument("--schemes", nargs="+", default=["w4a16", "w8a8", "fp8"])
    parser.add_argument("--ragged", action="store_true", help="as many tokens, in rows of random lengths")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        command = [
            *BITPRESS,
            "--data",
            write_rows(work / "rows.jsonl", windows(args.model, args.text, 64, 512, args.ragged)),
            args.model,
        ]
        alone = {scheme: measure(*command, work / scheme, "--scheme", scheme) for scheme in args.schemes}
        together = measure(*command, work / "all", "--scheme", ",".join(args.schemes))
        files = [path.relative_to(work) for scheme in args.schemes for path in (work / scheme).glob("*.safetensors")]
        same = all(filecmp.cmp(work / path, work / "all" / path, shallow=False) for path in files)
    for scheme, cost in alone.items():
        print(f"{scheme}: {cost}")
    share = together.seconds / sum(cost.seconds for cost in alone.values())
    print(f"together: {together}, {share:.2f} of the time, with {'the same' if same else 'OTHER'} bytes")


if __name__ == "__main__":
    main()
