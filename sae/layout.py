"""The files in the folder that `sae index` makes."""

from pathlib import Path

EMBEDDINGS_FILE, INDEX_FILE = "embeddings.safetensors", "index.safetensors"
EVALUATION_FOLDER = Path("evaluation")
METRICS_FILE, PLOTS_FILE, PREDICTIONS_FILE = (
    EVALUATION_FOLDER / name for name in ("metrics.json", "plots.png", "predictions.csv")
)


def autoencoder_file(folder: Path, fingerprint: str | None) -> Path:
    """Each has a name of its own, so that writing the index alone switches to a new one."""
    return folder / f"autoencoder-{fingerprint}.safetensors"


def names_file(folder: Path, fingerprint: str | None) -> Path:
    return folder / f"concepts-{fingerprint}.csv"
