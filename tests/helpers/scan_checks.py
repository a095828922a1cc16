"""Finding and checking the gradients of a `Scan`."""

from helpers.gradients import leaves_of, our_gradients, random_like
from helpers.scan_gradients import SUMS, assert_close_to, exact_gradients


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


def copies_of(alone, batch):
    """A large batch whose reference is small."""
    many = alone.map_tokens(lambda array: array.expand(batch, *array.shape[1:]))
    return many | {"state": alone["state"].expand(batch, -1, -1, -1)} if "state" in alone.arguments else many


def check_last_of_copies(alone, batch):
    changes = random_like(alone())
    found = found_for(copies_of(alone, batch), [change.expand(batch, -1, -1, -1) for change in changes])
    last = {name: each / batch if name in SUMS else each[-1:] for name, each in found.items()}
    assert_close_to(last, exact_gradients(alone.name, alone.arguments, changes), alone.values.dtype)
