import ast
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_no_two_classes_share_a_name():
    sources = [
        path
        for name in ("cumulus", "lightning_cumulus", "predictor", "scheduler")
        for path in (ROOT / name).rglob("*.py")
    ]
    names = Counter(
        node.name for path in sources for node in ast.parse(path.read_text()).body if isinstance(node, ast.ClassDef)
    )

    assert len(names) > 100
    assert [name for name, count in names.items() if count > 1] == []
