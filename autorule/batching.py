"""Group sequences into batches of similar length."""

from collections.abc import Iterator, Mapping


def by_length(lengths: Mapping[int, int], max_rows: int, max_tokens: int) -> Iterator[list[int]]:
    """Batches of keys, longest first so that running out of memory shows at once.

    `max_tokens` bounds a batch's size once padded. A longer sequence goes alone.
    """
    order = sorted(lengths, key=lambda key: -lengths[key])
    start = 0
    while start < len(order):
        rows = max(1, min(max_rows, max_tokens // max(1, lengths[order[start]])))
        yield order[start : start + rows]
        start += rows
