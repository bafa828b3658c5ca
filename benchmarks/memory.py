"""Peak memory of the command line, on an input and on one ten times as long. Linux and macOS.

python benchmarks/memory.py one_word.jsonl novel.txt
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path


def measure(name: str, arguments: list[str], content: str, file_name: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, file_name)
        source.write_text(content, encoding="utf-8")
        peak_of(name, [*arguments, "-i", str(source), "--json"])


def peak_of(name: str, arguments: list[str]) -> None:
    command = [sys.executable, "-m", "bothways", *arguments]
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{name} failed: {' '.join(command)}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{name:48} {peak / 1e9:.2f} GB  {time.perf_counter() - started:4.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cloze", type=Path, help="one-word cloze items")
    parser.add_argument("document", type=Path, help="a text of at least 60,000 characters")
    arguments = parser.parse_args()
    items = [json.loads(line) for line in arguments.cloze.read_text(encoding="utf-8").splitlines()]
    document = arguments.document.read_text(encoding="utf-8")

    for scale in (1, 10):
        rows = "".join(json.dumps(item) + "\n" for item in islice(cycle(items), 20 * scale))
        measure(f"fill, {20 * scale} rows", ["fill"], rows, "in.jsonl")
        sentences = (item["text"].replace("___{1}", item["answer"]) + "\n" for item in cycle(items))
        lines = "".join(islice(sentences, 100 * scale))
        measure(
            f"score --left-only, {100 * scale:,} rows", ["score", "--left-only", "--lines"], lines, "in.txt"
        )

        text = document[: 6_000 * scale]
        measure(f"score --left-only, {len(text):,} characters", ["score", "--left-only"], text, "in.txt")
        middle = text.index(" the ", len(text) // 2)
        gapped = f"{text[:middle]} ___{{1}} {text[middle + 5 :]}"
        measure(f"fill, one gap in {len(text):,} characters", ["fill"], gapped, "in.txt")


if __name__ == "__main__":
    main()
