"""MLflow's server, opening on the training runs. `cumulus ui` names it through the entry point `mlflow.app`.

Left to itself, the UI opens on its pages for language-model applications, and calls our runs "evaluation runs".
Which side it shows is a choice that it keeps in the browser, and no setting of the server changes the default.
"""

import json
import os
from pathlib import Path
from typing import Any

FIRST_PAGE_VARIABLE = "CUMULUS_UI_FIRST_PAGE"
_SCRIPT = """<script>
if (!location.hash) history.replaceState(null, "", %s);
localStorage["mlflow.workflowType_v1"] ??= '"machine_learning"';
</script>"""


def create_app() -> Any:
    from mlflow.server import app as pages
    from mlflow.server.fastapi_app import app

    if (index := Path(pages.static_folder or "", "index.html")).exists():
        script = _SCRIPT % json.dumps(os.environ.get(FIRST_PAGE_VARIABLE, "#/"))
        page = index.read_text().replace("</head>", f"{script}</head>")
        pages.view_functions["serve"] = lambda: page
    return app
