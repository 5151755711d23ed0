"""Scores each model on each table. It searches for both while it runs, so patterns must say which to send."""

import csv
import json
from pathlib import Path

files = sorted(path for path in Path().rglob("*") if path.is_file())
for model in (path for path in files if path.suffix == ".json"):
    slope = json.loads(model.read_text())["slope"]
    for table in (path for path in files if path.suffix == ".csv"):
        rows = list(csv.DictReader(table.read_text().splitlines()))
        error = sum(abs(slope * float(row["x"]) - float(row["y"])) for row in rows) / len(rows)
        print(f"{model} on {table}: mean error {error:.2f}")
