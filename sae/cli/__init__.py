"""The `sae` command. Torch is imported inside the commands, so that --help is quick."""

from gevit.cli.common import make_app
from sae.cli import build, judge, use

app = make_app(
    "Image search that explains itself, on sparse autoencoders and an exact L1 index.",
    build.index,
    use.search,
    use.name,
    judge.evaluate,
    use.app,
    build.embed,
    build.train,
)
