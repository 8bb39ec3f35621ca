import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.copies import make_task
from sae import metrics
from sae.challenge import Names, read_predictions, read_truth
from sae.concepts import read_names, write_names
from tests.helpers import SHARED, needs_shared
from tests.sae.conftest import draw_photo, sae


def test_names_that_hold_separators_come_back(tmp_path):
    names = {0: "tench; Tinca tinca", 3: "a;b\tc"}
    write_names(tmp_path / "names.csv", names)
    assert read_names(tmp_path / "names.csv", 4) == names


@pytest.mark.parametrize("top", [",dog", "dog", "index,name\n,dog"])
def test_a_first_name_without_an_index_is_refused(top, tmp_path):
    (path := tmp_path / "names.csv").write_text(f"{top}\n1,cat\n")
    with pytest.raises(ValueError, match="'dog' has no index"):
        read_names(path, 4)


@pytest.mark.parametrize(
    ("top", "latent"), [(",0", 3), (",name", 3), (",label", 0), ("My names", 0), ("Mine\n,0", 0)]
)
def test_a_title_or_the_header_of_pandas_is_passed_over(top, latent, tmp_path):
    (path := tmp_path / "names.csv").write_text(f"{top}\n{latent},cat\n")
    assert read_names(path, 4) == {latent: "cat"}


@given(st.integers(0, 2**31))
def test_metrics_agree_with_scikit_learn(seed):
    sklearn = pytest.importorskip("sklearn.metrics")
    generator = np.random.default_rng(seed)
    scores, correct = generator.random((6, 9)), generator.random((6, 9)) < 0.3
    correct[:, 0] = True
    flat, count = (correct.ravel(), scores.ravel()), correct.sum()
    assert metrics.micro_ap(scores, correct, 2 * count) == pytest.approx(
        sklearn.average_precision_score(*flat) / 2
    )
    hits = np.take_along_axis(correct, np.argsort(-scores), 1)
    expected = np.mean(
        [sklearn.average_precision_score(*row) for row in zip(correct, scores, strict=True)]
    )
    assert metrics.mean_average_precision(hits, hits.sum(1)) == pytest.approx(expected)

    precision, recall, thresholds = sklearn.precision_recall_curve(flat[0], flat[1].round(1))
    curve = metrics.precision_recall_curve(scores.round(1), correct, count)
    np.testing.assert_allclose(curve, [thresholds[::-1], precision[-2::-1], recall[-2::-1]])
    best, threshold = metrics.recall_at_precision(scores.round(1), correct, count, 0.4)
    assert best == pytest.approx(recall[precision >= 0.4].max())
    assert (
        threshold is None
        or metrics.at_threshold(scores.round(1), correct, count, threshold)[1] == best
    )


def test_ties_ranks_and_refusals():
    assert metrics.micro_ap([1, 1, 1], [1, 0, 0], 1) == pytest.approx(1 / 3)
    assert metrics.micro_ap([], [], 3) == 0
    assert metrics.recall_at_precision([], [], 3) == (0, None)
    hits, relevant = [[0, 1, 1], [1, 0, 0], [0, 0, 0]], [4, 1, 0]
    assert metrics.precision_at_k(hits, relevant, 2) == 0.5
    assert metrics.recall_at_k(hits, relevant, 2) == 0.625
    for arguments, message in (([np.nan], [1], 1), "NaN"), (([1, 2], [1, 1], 1), "num_positives"):
        with pytest.raises(ValueError, match=message):
            metrics.micro_ap(*arguments)


@needs_shared
@pytest.mark.parametrize(
    ("name", "micro_ap", "threshold", "precision"),
    [("clip", 0.039857, 0.889, 0.105), ("sae", 0.064693, -69.96, 0.3006)],
)
def test_spires_figures(name, micro_ap, threshold, precision, tmp_path):
    path = SHARED / f"retrieval/disc21_{name}_top1.csv"
    sae(
        "evaluate",
        "--predictions",
        path,
        "--positives",
        10_000,
        "--threshold",
        threshold,
        "--out",
        tmp_path,
    )
    figures = json.loads((tmp_path / "metrics.json").read_text())
    assert figures["micro_ap"] == pytest.approx(micro_ap, abs=5e-7)
    assert (figures["precision"], figures["recall"]) == pytest.approx((precision, 0.075), abs=1e-3)


@needs_shared
def test_spires_concept_names():
    names = read_names(SHARED / "retrieval/spire_concept_names.csv", 4096)
    assert (len(names), len(set(names.values()))) == (4096, 2618)


def truth_of(text, folder, are_all=True):
    (folder / "truth.csv").write_text(text, "utf-8", newline="")
    names = Names(["Q1", "Q2", "Q3"], are_all), Names(["R1.jpg", "R,3.jpg"], are_all)
    return read_truth(folder / "truth.csv", *names)


def test_an_id_finds_its_name_only_where_that_is_sure():
    names = ["a/007.png", "a/cafe\u0301.png", "a/1.png", "b/1.png"]
    assert [Names(names).find(id_) for id_ in ("7", "A\\Caf\xe9", "b/1")] == [*names[:2], names[3]]
    assert Names(names, are_all=False).find("007.png") is None
    with pytest.raises(ValueError, match="could be"):
        Names(names).find("1.png")


def test_an_id_may_lack_the_suffix_of_a_name_that_starts_with_a_dot():
    names = Names(["./a/1.png", "../b/2"], are_all=False)
    ids = "./a/1", "../b/2.JPG", "./a/1.jpg"
    assert [names.find(id_) for id_ in ids] == ["./a/1.png", "../b/2", None]


@pytest.mark.parametrize("are_all", [True, False])
@pytest.mark.parametrize(
    "text",
    [
        'Q1,R1\nQ2,\nQ3,"R,3"',
        "\ufeffQuery ID;Reference ID\r\nq1;r1.JPG\r\n;\r\nQ2;N/A\r\nQ3;R,3\r\n",
        "Copies, as of May\n\nreference\tnote\tquery\nR1\tsure\tQ1 \nR,3\t\tQ3\nR1\t\tQ1\n",
        "sep=;\n;Q1;R1;\n;Q3;R,3;\n",
    ],
)
def test_ground_truth_as_spreadsheets_save_it(text, are_all, tmp_path):
    assert truth_of(text, tmp_path, are_all) == {("Q1", "R1.jpg"), ("Q3", "R,3.jpg")}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Q1,R1\nQ3,R,3\n", "line 2: there are more cells"),
        ("copy,original\nQ1,R1\n", "header"),
        ("Q1,\n", "no true pair"),
    ],
)
def test_doubtful_ground_truth_is_refused(text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        truth_of(text, tmp_path, are_all=False)


def test_predictions(tmp_path):
    (path := tmp_path / "p.csv").write_text("Q1;R1;-0,5\nQ1;R2;1e-3\n")
    assert read_predictions(path).scores == {("Q1", "R1"): -0.5, ("Q1", "R2"): 0.001}
    for text, message in (
        ("Q1,R1,1\nQ1,R1,2\n", "line 2: the pair Q1, R1 is repeated"),
        ("Q,R,nan", "finite"),
        ('Q,R,"-1,081"', "thousands"),
    ):
        path.write_text(text)
        with pytest.raises(ValueError, match=message):
            read_predictions(path)


def test_the_copy_task_is_seeded_and_mostly_without_matches(tmp_path):
    for number in range(40):
        draw_photo(tmp_path / f"photos/{number}.png", number)
    made = []
    for out in tmp_path / "first", tmp_path / "second":
        make_task(tmp_path / "photos", out)
        made.append({path.relative_to(out): path.read_bytes() for path in out.rglob("*.*")})
    assert made[0] == made[1]
    rows = (tmp_path / "first/report/truth.csv").read_text().split()[1:]
    assert sum(row.endswith(",") for row in rows) / len(rows) == 0.8
