"""Trees of arrays that have a row for each request."""

import jax


def read_rows[Tree](tree: Tree, indices: jax.Array) -> Tree:
    """An index of NOWHERE reads the last row."""
    return jax.tree.map(lambda array: array.at[indices].get(mode="clip"), tree)


def write_rows[Tree](tree: Tree, indices: jax.Array, new: Tree) -> Tree:
    """An index of NOWHERE writes nothing."""
    return jax.tree.map(lambda array, rows: array.at[indices].set(rows, mode="drop"), tree, new)
