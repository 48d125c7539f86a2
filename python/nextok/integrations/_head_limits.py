"""With how many rows in a step a `Head` is faster than the dense matmul. See docs/head.md."""

MOST_ROWS = {"cpu": 16, "cuda": 8}


def most_rows(device_type: str, top_k: int, top_p: float) -> int:
    """For a request that draws. Under top-p alone a row is now and then computed whole after a long
    search, and on a GPU the whole batch waits for it."""
    if device_type == "cuda" and top_p < 1 and top_k <= 0:
        return 1
    return MOST_ROWS.get(device_type, 0)
