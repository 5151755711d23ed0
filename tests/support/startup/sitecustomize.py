"""Python imports this at start-up in the processes that the tests start."""

import quick_start  # noqa: F401
