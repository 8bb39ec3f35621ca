import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from gevit import create_model, save_model
from sae import Collection, photos, read_embeddings
from sae.encoders import Encoder
from tests.helpers import error
from tests.sae.conftest import ODD_NAME, WORDS, draw_photo, sae


@pytest.fixture
def own(indexed, tmp_path, monkeypatch):
    """A copy of the index, in the default place."""
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(indexed / "index", tmp_path / "sae-index")


@pytest.mark.parametrize("turn", list(Image.Transpose))
def test_a_turned_or_mirrored_copy_has_the_same_code(indexed, own, turn):
    Image.open(indexed / "photos/album1/7.png").transpose(turn).save("query.png")
    first, second, *_ = json.loads(sae("search", "query.png", "--json").stdout)
    assert first["name"] == "album1/7.png"
    assert first["l1"] < 1e-4 < second["l1"]


def test_the_reasons_add_up_to_the_distance(own):
    collection = Collection()
    query = collection.embedding_of("album0/4.png")
    for farthest in False, True:
        distances, _ = collection.index.search_embeddings(
            query, collection.autoencoder, 31, farthest
        )
        hits = collection.search(query, 31, farthest=farthest)
        assert [sum(c.part for c in hit.shared + hit.apart) for hit in hits] == pytest.approx(
            distances[0].tolist()
        )
        assert all(c.query and c.hit for hit in hits for c in hit.shared)
        assert all(c.part == c.query + c.hit for hit in hits for c in hit.apart)
    cosines = [hit.cosine for hit in collection.search(query, 5, "cosine")]
    assert cosines == sorted(cosines, reverse=True)


def test_names_text_duplicates_and_sheets(own, tmp_path):
    (tmp_path / "words.txt").write_text("\ufeff" + "\n\n".join([*WORDS, "=cmd"]), "utf-8")
    sae("name", "--vocabulary", "words.txt", "--sheet", "concepts.png")
    names = Collection().concept_names
    assert len(names) == 192
    assert set(names.values()) <= {*WORDS, "=cmd"}
    assert ",=cmd" not in Collection().names_file.read_text()

    (tmp_path / "names.csv").write_text("".join(f"{n},name {n}\n" for n in range(192)))
    assert "--overwrite" in sae("name", "--csv", "names.csv", fails=True).output
    sae("name", "--csv", "names.csv", "--overwrite")
    table = sae("search", "--text", "a red dog", "-k", 3, "--sheet", "text.png").stdout
    assert len(table.splitlines()) == 4
    assert "name " in table

    pairs = json.loads(
        sae("search", "--duplicates", "--radius", 0.01, "--json", "--sheet", "pairs.png").stdout
    )
    assert pairs == [
        {"l1": pytest.approx(0, abs=1e-4), "first": ODD_NAME, "second": "album1/3.png"}
    ]
    assert all(Image.open(f"{name}.png").width > 500 for name in ("concepts", "text", "pairs"))


def test_a_second_run_embeds_what_changed_and_a_killed_one_goes_on(
    tiny_clip, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for number in range(20):
        draw_photo(tmp_path / f"photos/{number:02}.png", number)
    (tmp_path / "photos/broken.jpg").write_bytes(b"not a photo")

    def dies_after_one_batch(self, images, embed=Encoder.embed_images):
        patch.setattr(Encoder, "embed_images", lambda *_: 1 / 0)
        return embed(self, images)

    with monkeypatch.context() as patch:
        patch.setattr(photos, "JOURNAL_SECONDS", 0)
        patch.setattr(Encoder, "embed_images", dies_after_one_batch)
        with pytest.raises(ZeroDivisionError):
            sae("index", "photos", "--encoder", tiny_clip)
    output = sae("index", "photos", "-k", 4).output
    assert "20 images: 12 embedded, 0 removed, 1 skipped" in output
    assert "broken.jpg" in output
    before = Collection()

    (tmp_path / "photos/03.png").unlink()
    draw_photo(tmp_path / "photos/05.png", 50)
    draw_photo(tmp_path / "photos/new.png", 3)
    (tmp_path / "photos").rename(tmp_path / "moved")
    assert "20 images: 2 embedded, 1 removed" in sae("index", "moved").output
    after = Collection()
    assert after.autoencoder.fingerprint == before.autoencoder.fingerprint
    assert error(after.embedding_of("new.png"), before.embedding_of("03.png")) < 1e-5
    assert error(after.embedding_of("05.png"), before.embedding_of("05.png")) > 1e-2
    assert not [path.name for path in after.folder.glob(".*") if "lock" not in path.name]

    draw_photo(tmp_path / "other/1.png", 1)
    for arguments in ["other"], ["moved", "--invariant", "C4"]:
        assert "choose another --out" in sae("index", *arguments, fails=True).output
    assert Collection().names == after.names


def test_an_index_survives_slips(indexed, tiny_clip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(indexed / "photos", "drive")
    shutil.copytree(tiny_clip, "encoder")
    sae("index", "drive", "--encoder", "encoder", "-k", 4)
    for old, new in ("drive/album0", "drive/renamed"), ("encoder", "encoder2"):
        Path(old).rename(new)
    assert "0 embedded, 0 removed" in sae("index", "drive", "--encoder", "encoder2", "-k", 4).output

    draw_photo(tmp_path / "drive/album1/1.png", 2)
    assert (
        "invariant" in sae("index", "drive", "--autoencoder", indexed / "index", fails=True).output
    )
    hits = json.loads(sae("search", "drive/renamed/2.png", "--json", "-k", 2).stdout)
    assert {hit["name"] for hit in hits} == {"album1/1.png", "renamed/2.png"}
    assert (
        "not an earlier sheet"
        in sae("search", "album1/1.png", "--sheet", "drive/album1/3.png", fails=True).output
    )

    Path("truth.csv").write_text("album1/1,renamed/2\n")
    sae("evaluate", "--queries", "drive", "--truth", "truth.csv")
    assert json.loads(Path("sae-index/evaluation/metrics.json").read_text())["precision_at_1"] == 1

    Path("drive/album1").rename("away")
    Path("drive/album1").symlink_to("nowhere")
    assert "is broken" in sae("index", "drive", fails=True).output
    Path("drive").rename("unplugged")
    draw_photo(tmp_path / "other/album1/3.png", 3)
    assert "choose another --out" in sae("index", "other", fails=True).output
    assert len(Collection().names) == 31


def test_the_separate_steps_and_embeddings_from_elsewhere(
    indexed, tiny_clip, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    sae("embed", indexed / "photos", "--encoder", tiny_clip, "--hdf5", "theirs.h5")
    assert "unexplained" in sae("train", "embeddings.safetensors", "-k", 4, "--steps", 20).output
    assert "--overwrite" in sae("train", "theirs.h5", fails=True).output
    sae("index", "theirs.h5", "--autoencoder", "autoencoder.safetensors")
    assert sae("search", "album0/2.png").stdout.splitlines()[1].split()[:2] == [
        "album0/2.png",
        "0.000",
    ]
    photo = indexed / "photos/album0/2.png"
    assert "--encoder" in sae("search", photo, fails=True).output
    sae("index", "theirs.h5", "--encoder", tiny_clip, "--photos", indexed / "photos")
    assert "album0/2.png" in sae("search", photo, "-k", 1).stdout

    arguments = (
        "index",
        "embeddings.safetensors",
        "--out",
        "mixed",
        "--autoencoder",
        indexed / "index",
    )
    assert "invariant to D4" in sae(*arguments, fails=True).output
    np.save("bad.npy", np.full((9, 4), np.nan))
    assert "NaN" in sae("index", "bad.npy", "--out", "bad", fails=True).output


@pytest.mark.parametrize("metric", ["l1", "cosine"])
def test_evaluate_searches_and_reads_its_own_predictions(own, tmp_path, metric):
    for number in 0, 1, 2, 40, 41:
        draw_photo(tmp_path / f"queries/-q{number}.JPG", number, (60, 60))
    for number in range(50, 55):
        draw_photo(tmp_path / f"background/{number}.png", number)
    (tmp_path / "truth.csv").write_text("-q0,album0/0\n-q1,album1/1.png\n-Q2,album0/2\n-q40,\n")
    common = "evaluate", "--truth", "truth.csv", "--threshold", 0
    searched = sae(
        *common, "--queries", "queries", "--metric", metric, "--background", "background"
    ).stdout
    assert json.loads((own / "evaluation/metrics.json").read_text())["recall_at_1"] == 1
    with (own / "evaluation/predictions.csv").open() as file:
        assert all(row[0].startswith("'-q") for row in list(csv.reader(file))[1:])
    assert sae(*common, "--predictions", own / "evaluation/predictions.csv").stdout == searched
    (tmp_path / "truth.csv").write_text("-q0,album0/0\n-q1,gone\n")
    assert (
        "line 2: there is no reference 'gone'"
        in sae(*common, "--queries", "queries", fails=True).output
    )


@pytest.fixture
def evaluate(own):
    """The command that searches for one photo."""
    draw_photo(Path("queries/q.png"), 0)
    Path("truth.csv").write_text("q,album0/0\n")
    return "evaluate", "--queries", "queries", "--truth", "truth.csv"


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:-2] + b"??"])
def test_a_damaged_cache_is_made_again(own, evaluate, damage):
    Path("words.txt").write_text("\n".join(WORDS))
    name = "name", "--vocabulary", "words.txt", "--overwrite"
    for command, pattern in (evaluate, "images-*"), (name, "words-*"):
        expected = sae(*command).stdout
        (cache,) = own.glob(pattern)
        cache.write_bytes(damage(cache.read_bytes()))
        with pytest.raises(ValueError, match=cache.name):
            read_embeddings(cache)
        assert sae(*command).stdout == expected
        read_embeddings(cache)


def test_queries_are_embedded_again_for_another_encoder(indexed, own, evaluate, tiny_clip):
    sae(*evaluate)
    (own / "embeddings.safetensors").unlink()
    sae("index", indexed / "photos", "--encoder", tiny_clip, "--retrain", "-k", 4)
    sae(*evaluate)


def test_evaluate_replaces_only_its_own_files(evaluate):
    (theirs := Path("predictions.csv")).write_text("q,album0/0,1\n")
    sae("evaluate", "--predictions", theirs, "--truth", "truth.csv", "--out", ".")
    assert "did not write predictions.csv" in sae(*evaluate, "--out", ".", fails=True).output
    assert theirs.read_text() == "q,album0/0,1\n"
    for text in "", "0.5", '{"loss": 1}\n{"loss": 0}':
        Path("metrics.json").write_text(text)
        assert "did not write metrics.json" in sae(*evaluate, "--out", ".", fails=True).output


@pytest.mark.parametrize("id_", ["phone.HEIC", "phone"])
def test_a_query_in_an_unread_format_is_named_and_missed(evaluate, id_):
    for name in "phone.HEIC", "q.heic":  # the second was converted to q.png
        Path("queries", name).write_bytes(b"\0\0\0\x18ftypheic")
    Path("truth.csv").write_text(f"q,album0/0\n{id_},album1/1\n")
    output = sae(*evaluate).output
    assert "Skipped" in output
    assert "phone.HEIC" in output
    assert json.loads(Path("sae-index/evaluation/metrics.json").read_text())["map"] == 0.5


def test_queries_that_share_a_name_are_refused(evaluate):
    torch.save({"vectors": torch.eye(2, 24), "names": ["q", "q"]}, "queries.pt")
    result = sae("evaluate", "--queries", "queries.pt", "--truth", "truth.csv", fails=True)
    assert "several queries have the name 'q'" in result.output


def test_the_encoder_of_a_file_of_embeddings_can_be_named_later(indexed, tiny_clip, own):
    np.save("theirs.npy", Collection().embeddings[:].numpy())
    options = "--out", "new", "--autoencoder", own
    sae("index", "theirs.npy", *options)
    encoder = "--encoder", tiny_clip, "--invariant", "D4"
    sae("index", "new/embeddings.safetensors", *options, *encoder, "--photos", indexed)
    named = Collection("new").embeddings
    assert (named.encoder, named.folder) == (Collection().embeddings.encoder, indexed)

    sae("index", "theirs.npy", *options, "--encoder", shutil.copytree(tiny_clip, "moved"))
    assert Collection("new").embeddings.encoder.invariant == "D4"


def test_options_that_do_not_go_together(indexed, own):
    index = "index", indexed / "photos", "-k", 5
    assert "add --retrain" in sae(*index, fails=True).output
    assert "leave them out" in sae(*index, "--autoencoder", own, fails=True).output
    assert "--photos is for" in sae(*index[:2], "--photos", indexed, fails=True).output
    assert "--farthest is for" in sae("search", "--duplicates", "--farthest", fails=True).output


@pytest.mark.parametrize("preset", ["gcnn", "vit_mnist"])
def test_a_trained_model_is_an_encoder_until_it_changes(preset, indexed, tmp_path):
    save_model(create_model(preset), tmp_path / "model.safetensors")
    sae(
        "embed",
        indexed / "photos",
        "--encoder",
        tmp_path,
        "--out",
        out := tmp_path / "e.safetensors",
    )
    embeddings = read_embeddings(out)
    assert embeddings[:].shape == (31, {"gcnn": 16, "vit_mnist": 64}[preset])
    with pytest.raises(ValueError, match="reads no text"):
        Encoder.reopen(embeddings.encoder).embed_text(["dog"])
    save_model(create_model(preset), tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="have changed"):
        Encoder.reopen(embeddings.encoder)


def test_clip_embeds_as_transformers_does(tiny_clip):
    transformers = pytest.importorskip("transformers")
    model, processor = (
        kind.from_pretrained(tiny_clip)
        for kind in (transformers.CLIPModel, transformers.CLIPProcessor)
    )
    pixels = torch.randint(256, (3, 16, 16)).byte()
    texts = ["dog", "a red church"]
    encoder = Encoder(str(tiny_clip))
    expected = model(
        **processor(text=texts, images=pixels, do_resize=False, padding=True, return_tensors="pt")
    )
    image = encoder.embed_images([encoder.prepare(pixels)])
    assert error(image / image.norm(), expected.image_embeds) < 1e-5
    assert error(encoder.embed_text(texts), expected.text_embeds) < 1e-5
    assert sorted(encoder.whole_words()) == sorted(WORDS)
