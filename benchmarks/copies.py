"""Makes a copy-detection task from any folder of photos, in the manner of DISC21."""

import io
import random

from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

from gevit.data.images import image_paths
from gevit.files import write_csv

PARTS = "tuning", "report"
MATCHED = 0.2  # of the queries
LARGEST_SIDE = 512
TURNS_AND_MIRRORS = list(Image.Transpose)


def crop(image, chance):
    width, height = (round(side * chance.uniform(0.6, 0.95)) for side in image.size)
    left, top = chance.randint(0, image.width - width), chance.randint(0, image.height - height)
    return image.crop((left, top, left + width, top + height))


def turn(image, chance):
    angle = chance.choice([90, 180, 270, chance.uniform(-30, 30)])
    return image.rotate(angle, Image.Resampling.BILINEAR, expand=angle % 90 == 0)


def mirror(image, chance):
    return chance.choice([ImageOps.mirror, ImageOps.flip])(image)


def recolour(image, chance):
    for enhancer in ImageEnhance.Brightness, ImageEnhance.Contrast:
        image = enhancer(image).enhance(chance.uniform(0.6, 1.5))
    return ImageEnhance.Color(image).enhance(chance.choice([0, chance.uniform(0.3, 2)]))


def blur(image, chance):
    return image.filter(ImageFilter.GaussianBlur(min(image.size) * chance.uniform(0.004, 0.015)))


def compress(image, chance):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=chance.randint(8, 35))
    return Image.open(file)


def overlay(image, chance):
    def colour():
        return tuple(chance.randrange(256) for _ in range(3))

    image, side = image.copy(), min(image.size)
    draw = ImageDraw.Draw(image)
    x, y = (chance.uniform(0, 0.7 * length) for length in image.size)
    size = side * chance.uniform(0.15, 0.35)
    chance.choice([draw.ellipse, draw.rectangle])((x, y, x + size, y + size), colour())
    text = "".join(chance.choices("abcdefghijklmnopqrstuvwxyz ", k=12))
    place = 0.05 * image.width, chance.uniform(0, 0.85) * image.height
    draw.text(place, text, colour(), font_size=max(0.13 * side, 4))
    return image


EDITS = crop, turn, mirror, recolour, blur, overlay, compress


def edited(image, chance):
    chosen = chance.sample(EDITS, chance.randint(1, 4))
    for edit in sorted(chosen, key=EDITS.index):
        image = edit(image, chance)
    return image


def opened(path):
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    image.thumbnail((LARGEST_SIDE, LARGEST_SIDE))
    return image


def save(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, compress_level=1)


def make_task(photos, out, seed=0, most=4000):
    """A fifth of the photos are the background. Each part has a fifth as references, and a fifth
    to be edited into queries with no match. A quarter of its references are edited too, and the
    report's are also mirrored or turned, with no other change. A photo's folder is its kind."""
    chance = random.Random(seed)
    paths = image_paths(photos)
    chance.shuffle(paths)
    share = min(len(paths), most) // 5
    if share < 8:
        raise ValueError(f"the task needs 40 photos, and {photos} has {len(paths)}")
    background, *fifths = (paths[start : start + share] for start in range(0, 5 * share, share))
    for number, path in enumerate(background):
        save(opened(path), out / "background" / f"B{number:05}.png")
    for part, references, others in zip(PARTS, fifths[::2], fifths[1::2], strict=True):
        named = [(f"R{number:05}", path) for number, path in enumerate(references)]
        for name, path in named:
            save(opened(path), out / part / "references" / f"{name}.png")
        kinds = ((name, path.parent.relative_to(photos).name) for name, path in named)
        write_csv(out / part / "kinds.csv", kinds)
        copied = named[: round(share * MATCHED / (1 - MATCHED))]
        sources = copied + [("", path) for path in others]
        chance.shuffle(sources)
        truth = [(f"Q{number:05}", name) for number, (name, _) in enumerate(sources)]
        for (query, _), (_, path) in zip(truth, sources, strict=True):
            save(edited(opened(path), chance), out / part / "queries" / f"{query}.png")
        write_csv(out / part / "truth.csv", [("query_id", "reference_id"), *truth])
    for name, path in copied:
        turned = opened(path).transpose(chance.choice(TURNS_AND_MIRRORS))
        save(turned, out / "turned" / f"{name}.png")
