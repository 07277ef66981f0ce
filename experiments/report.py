"""How an experiment starts, and where its results go."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

from glm_jax.errors import SetupError
from serving import flags as common

if TYPE_CHECKING:
    from matplotlib.figure import Figure

OUTPUT_DIR = flags.DEFINE_string(
    "output_dir", "results", "Where to write the results, as JSON and a plot."
)
QUICK = flags.DEFINE_bool(
    "quick", False, "The smallest inputs that show that a long experiment runs."
)


def start(main: Callable[[Path], None]) -> None:
    """Runs `main` with the output folder, which is made first so a bad path wastes no long run."""

    def with_folder() -> None:
        folder = Path(OUTPUT_DIR.value).expanduser()
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SetupError(f"cannot write to {folder}: {error.strerror}") from error
        main(folder)

    flags.set_default(common.LOG_LEVEL, "error")
    common.start(with_folder)


def figure(panels: int) -> "Figure":
    from matplotlib.figure import Figure  # Slow to import.

    plot = Figure(figsize=(5 * panels, 3.8), layout="constrained")
    plot.subplots(1, panels)
    return plot


def save(folder: Path, name: str, results: object, plot: "Figure") -> None:
    (folder / f"{name}.json").write_text(json.dumps(results, indent=1) + "\n")
    plot.savefig(folder / f"{name}.png")
