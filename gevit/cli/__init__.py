"""The `gevit` command. Torch is imported inside the commands, so that --help is quick."""

from gevit.cli.check import check
from gevit.cli.common import make_app
from gevit.cli.info import info
from gevit.cli.plot import plot
from gevit.cli.profile import profile
from gevit.cli.train import train
from gevit.cli.use import evaluate, predict

COMMANDS = train, evaluate, predict, check, profile, plot, info
app = make_app("Rotation- and mirror-equivariant vision on fused kernels.", *COMMANDS)
