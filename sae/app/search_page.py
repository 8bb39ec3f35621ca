"""Streamlit runs this from the top after each click. It reads captions and messages as Markdown, so
names of files and concepts go only into `st.text`, tables and options."""

import json
import sys
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

import streamlit as st
from PIL import Image
from torch import Tensor

from gevit.cli.common import printable
from gevit.data.decoding import read_image
from sae.collection import Collection, Hit, by_name, reasons
from sae.layout import METRICS_FILE, PLOTS_FILE
from sae.pictures import thumbnail

MOST_OPTIONS = 200  # in a list to pick from


@st.cache_resource(max_entries=1, show_spinner="Opening the index")
def open_collection(folder: Path, written: list[int]) -> Collection:
    """`written` makes it open again after `sae index` or `sae name`."""
    return Collection(folder)


@st.cache_resource(max_entries=1000, show_spinner=False)
def picture(path: Path, written: list[int]) -> Image.Image:
    return thumbnail(path)


@st.cache_resource(max_entries=8, show_spinner="Embedding the image")
def embed_upload(content: bytes, written: list[int]) -> tuple[Image.Image, Tensor]:
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "upload")).write_bytes(content)
        pixels = read_image(path)
    return thumbnail(pixels), collection.embed_image(pixels)


def show(place: Any, name: str) -> None:
    place.image(picture(collection.path_of(name), written), width="stretch")


def choose_query() -> tuple[Image.Image, Tensor] | None:
    upload = st.sidebar.file_uploader("Upload an image")
    wanted = st.sidebar.text_input("Or find one by name").lower()
    names = list(
        islice((name for name in collection.names if wanted in name.lower()), MOST_OPTIONS)
    )
    name = st.sidebar.selectbox(
        "Pick an image", names, format_func=printable, disabled=bool(upload)
    )
    if upload:
        return embed_upload(upload.getvalue(), written)
    if name is None:
        return None
    return picture(collection.path_of(name), written), collection.embedding_of(name)


def show_hit(hit: Hit) -> None:
    left, right = st.columns([1, 3])
    show(left, hit.name)
    shared, apart = reasons(hit)
    lines = (
        hit.name,
        f"L1 {hit.l1:.3f}, cosine {hit.cosine:.3f}",
        f"Shared: {shared or 'nothing'}",
        f"Apart: {apart or 'nothing'}",
    )
    right.text(printable("\n".join(lines)))


def search_view() -> None:
    query = choose_query()
    text = st.sidebar.text_input("Or search by words") if collection.reads_text else ""
    count = st.sidebar.slider("Results", 1, 20, 4)
    if text.strip():
        st.subheader("Nearest to the words")
        for hit in collection.search_text(text, count):
            with st.container(width=700):
                show_hit(hit)
        return
    if query is None:
        st.info("No image has such a name.")
        return
    image, embedding = query
    left, right = st.columns([1, 4])
    left.image(image)
    code = enumerate(collection.code_of(embedding).tolist())
    top = by_name((collection.concept_name(latent), share) for latent, share in code if share)
    rows = [{"Top concept": name, "Strength": share} for name, share in islice(top.items(), 5)]
    bars = st.column_config.ProgressColumn(format="%.3f", max_value=max(top.values(), default=1))
    right.dataframe(rows, column_config={"Strength": bars})
    for word, farthest in ("Nearest", False), ("Farthest", True):
        for column, label in zip(st.columns(2), ("L1", "cosine"), strict=True):
            with column:
                st.subheader(f"{word} by {label}")
                for hit in collection.search(embedding, count, label.lower(), farthest):
                    show_hit(hit)


def concepts_view() -> None:
    uses = collection.commonest_concepts(collection.index.width)
    wanted = st.sidebar.text_input("Find a concept")
    labels = {
        n: f"{collection.concept_name(n)} (latent {n}, in {count:,} images)"
        for n, count in uses.items()
    }
    latents = [n for n, label in labels.items() if wanted.lower() in label.lower()][:MOST_OPTIONS]
    latent = st.selectbox("Concept, the commonest first", latents, format_func=labels.__getitem__)
    examples = {} if latent is None else collection.examples(latent, 18)
    for place, (name, strength) in enumerate(examples.items()):
        if place % 6 == 0:
            columns = st.columns(6)
        show(columns[place % 6], name)
        columns[place % 6].text(f"{strength:.3f} {printable(name)}")


def evaluation_view() -> None:
    if not (folder / PLOTS_FILE).exists():
        st.info("Run `sae evaluate --queries QUERIES --truth TRUTH.csv` to see its plots here.")
        return
    figures = json.loads((folder / METRICS_FILE).read_bytes())
    settings = figures.pop("settings")
    if settings.pop("index", collection.index.note) != collection.index.note:
        st.warning("The index has changed since this evaluation.")
    st.text(printable("\n".join(f"{name}: {value}" for name, value in settings.items())))
    st.image((folder / PLOTS_FILE).read_bytes())
    st.dataframe([{"Metric": name, "Value": value} for name, value in figures.items()], width=500)


st.set_page_config(page_title="Image search", layout="wide")
folder = Path(sys.argv[1])
written = [
    p.stat().st_mtime_ns
    for start in ("embeddings.*", "index.*", "concepts-*")
    for p in sorted(folder.glob(start))
]
views = {"Search": search_view, "Concepts": concepts_view, "Evaluation": evaluation_view}
try:
    collection = open_collection(folder, written)
    views[st.sidebar.radio(f"{len(collection.names):,} images", views)]()
except (ValueError, OSError, ImportError) as error:
    st.error("That did not work.")
    st.text(printable(str(error)))
