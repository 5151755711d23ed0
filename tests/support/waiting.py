import time


def until(condition, what="the condition", timeout=90):
    """The first true value of `condition()`. The limit only ends a hung test, so it is generous."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Gave up waiting for {what() if callable(what) else what}.")
        time.sleep(0.02)
    return value
