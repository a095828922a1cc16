"""Finding and checking the gradients of a `Scan`."""

from helpers.gradients import leaves_of, our_gradients, random_like
from helpers.scan_gradients import assert_close_to, exact_gradients


def with_state(scan, rows, **options):
    return scan | {"state": scan.states(rows), "return_state": True} | options


def found_for(scan, changes):
    """By name, and also into poisoned arrays."""
    return dict(
        zip(leaves_of((), scan.arguments), our_gradients(scan.name, (), scan.arguments, changes), strict=True)
    )


def check(scan, changes=None):
    changes = changes or random_like(scan())
    found = found_for(scan, changes)
    assert_close_to(found, exact_gradients(scan.name, scan.arguments, changes), scan.values.dtype)
    return found
