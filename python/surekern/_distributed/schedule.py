"""Which tokens a rank works on, and which of its queries meet which keys at each step of the ring.

With causality, the last rank's slice would see every key, and the first rank's hardly any. So each rank
first swaps the second half of its slice with that of its mirror rank, `size - 1 - rank`. It then has an early
and a late piece, and the ranks' pairs of pieces nest. Of the four products between two ranks' pieces exactly
two are visible, so at every step all ranks have the same work.
"""

from typing import NamedTuple

_ALL = slice(None)


class Step(NamedTuple):
    queries: slice
    keys: slice
    causal: bool


def mirror(rank: int, size: int) -> int:
    return size - 1 - rank


def kept_length(length: int) -> int:
    """Of the half that stays on its rank."""
    return (length + 1) // 2


def keeps_early_piece(rank: int, size: int) -> bool:
    return rank <= mirror(rank, size)


def steps(rank: int, size: int, length: int, causal: bool) -> list[Step]:
    """Step s is over the keys of rank `rank - s`."""
    if not causal:
        return [Step(_ALL, _ALL, False)] * size

    def early_piece(of: int) -> range:
        """Its positions in the whole sequence."""
        if keeps_early_piece(of, size):
            return range(of * length, of * length + kept_length(length))
        return range(mirror(of, size) * length + kept_length(length), (mirror(of, size) + 1) * length)

    own, found = early_piece(rank), [Step(_ALL, _ALL, True)]
    for other in (early_piece((rank - step) % size) for step in range(1, size)):
        # An empty piece comes before one that starts where it does.
        is_outside = (other.start, other.stop) < (own.start, own.stop)
        found.append(
            Step(_ALL, slice(len(other)), False) if is_outside else Step(slice(len(own), None), _ALL, False)
        )
    return found
