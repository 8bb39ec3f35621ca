import string

import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

from sae.cli import app

WORDS = "red", "green", "blue", "dog", "church"
ODD_NAME = "=![x](y) <b>$a$.png"  # a formula, Markdown, HTML and TeX


def draw_photo(path, seed, size=(45, 31)):
    """Smooth, and with odd, unequal sides."""
    coarse = torch.randint(256, (4, 5, 3), generator=torch.Generator().manual_seed(seed))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(coarse.byte().numpy()).resize(size, Image.Resampling.BICUBIC).save(path)


def sae(*arguments, fails=False):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == fails, result.output
    return result


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("tiny-clip")
    letters = [letter + end for letter in string.ascii_lowercase + "." for end in ("", "</w>")]
    tokens = [*letters, *(f"{word}</w>" for word in WORDS), "<|startoftext|>", "<|endoftext|>"]
    transformers.CLIPTokenizer({token: i for i, token in enumerate(tokens)}, []).save_pretrained(
        folder
    )
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    text = {
        "vocab_size": len(tokens),
        "bos_token_id": len(tokens) - 2,
        "eos_token_id": len(tokens) - 1,
    }
    config = transformers.CLIPConfig(
        text_config=sizes | text,
        vision_config=sizes | {"image_size": 16, "patch_size": 4},
        projection_dim=24,
    )
    torch.manual_seed(0)
    transformers.CLIPModel(config).save_pretrained(folder)
    transformers.CLIPImageProcessor(crop_size=16).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def indexed(tmp_path_factory, tiny_clip):
    """A folder that holds `photos` and their `index`. Tests leave both as they are."""
    folder = tmp_path_factory.mktemp("indexed")
    for number in range(30):
        draw_photo(folder / "photos" / f"album{number % 2}" / f"{number}.png", number)
    draw_photo(folder / "photos" / ODD_NAME, 3)
    options = "--encoder", tiny_clip, "--invariant", "D4", "-k", 8
    sae("index", folder / "photos", "--out", folder / "index", *options)
    return folder
