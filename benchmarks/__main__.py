"""`make bench [UPSTREAM=folder]`: each stage beside its rival, on a CPU."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks import building, reading, teachers
from evoscene_pipeline.summary import table

RESULTS = Path(__file__).parent / "results" / "cpu.json"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--upstream", default="", help="See benchmarks/upstream.py.")
    parser.add_argument("--only", choices=["teachers", "reading", "building"])
    options = parser.parse_args()
    upstream = Path(options.upstream).resolve() if options.upstream else None
    parts = {"teachers": lambda at: teachers.rows(at, upstream), "reading": reading.rows, "building": building.rows}
    rows = []
    for name in [options.only] if options.only else parts:
        with tempfile.TemporaryDirectory() as scratch:
            rows += parts[name](Path(scratch))

    def cells(row):
        numbers = ("not measured" if value is None else f"{value:.3g}" for value in (row.ours, row.baseline, row.ratio))
        return row.name, *numbers, row.unit, row.note

    print("\n".join(table([("name", "ours", "baseline", "ratio", "unit", ""), *map(cells, rows)])))
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text(json.dumps([row._asdict() for row in rows], indent=2))


if __name__ == "__main__":
    main()
