"""The experiments of docs/results.md, each as one command:

    python -m benchmarks.experiments rotated_mnist --data DATA

DATA holds the folders mnist, pcam and imagenette. An experiment that is stopped goes on from its
runs in --work, but its time then counts only the rest.
"""

import csv
import json
import os
import shlex
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import typer

from benchmarks.hardware import environment
from gevit.files import write_json

RESULTS = Path(__file__).parent / "results" / "experiments"
KEPT = "test_accuracy", "validation_accuracy", "examples", "recipe", "history"


@dataclass
class Bench:
    data: Path
    work: Path
    checkpoints: Path | None
    commands: list[str] = field(default_factory=list)

    def run(self, command):
        """What it prints. DATA and WORK stand for the folders."""
        self.commands.append(command)
        places = {"DATA": self.data, "WORK": self.work}
        words = (word.partition("/") for word in shlex.split(command))
        arguments = [f"{places.get(start, start)}{slash}{rest}" for start, slash, rest in words]
        printed = subprocess.check_output([sys.executable, "-m", *arguments], text=True)
        return printed.replace(str(self.data.resolve()), "DATA")

    def train(self, name, command):
        print(self.run(f"{command} --out WORK/{name} --resume"))
        metrics = json.loads((self.work / name / "metrics.json").read_text())
        return {key: metrics[key] for key in KEPT}


def rotated_mnist(bench):
    model = "--model gcnn --group C8 --label-smoothing 0.1"
    return bench.train("run", f"gevit train --data DATA/mnist {model} --epochs 20")


def thousand_digits(bench):
    return bench.train("run", "gevit train --data DATA/mnist --fraction 0.1 --epochs 50")


def upright_to_rotated(bench):
    data = "--data mnist --root DATA/mnist"
    upright = bench.train("run", f"gevit train {data} --model gcnn --group C12 --epochs 1")
    return {
        "upright": upright,
        "rotated": bench.run("gevit evaluate WORK/run --data DATA/mnist").splitlines(),
    }


def published_presets(bench):
    recipe = "--optimizer adam --lr 1e-3 --weight-decay 1e-4 --schedule constant"
    recipe += " --batch-size 8 --augment none"
    return {
        preset: bench.train(preset, f"gevit train --model {preset} {recipe} --epochs 5")
        for preset in ("gevit_rotmnist", "gsa_rotmnist")
    }


def pcam_hybrid(bench):
    recipe = "--image-size 64 --augment flip,shift,stain --epochs 24"
    return bench.train("run", f"gevit train --data DATA/pcam {recipe}")


def pcam_posthoc(bench):
    tuning = "--group C1 --regime whole --image-size 96 --augment flip,quarter,shift,stain"
    tuning += " --label-smoothing 0.1 --lr 1e-3 --epochs 10"
    plain = bench.train("run", f"posthoc finetune timm:resnet18.a1_in1k --data DATA/pcam {tuning}")
    wrapped = {
        split: bench.run(f"posthoc evaluate WORK/run --group D4 --split {split}").splitlines()
        for split in ("validation", "test")
    }
    return {"plain": plain, "wrapped": wrapped}


def patch_sizes(bench):
    cases = "--patch-sizes 3,6,12,16 --windows 3 --no-eager"
    bench.run(f"gevit profile --data DATA/pcam {cases} --epochs 2 --out WORK/profile")
    with (bench.work / "profile/profile.csv").open() as file:
        return list(csv.DictReader(file))


def imagenette_vit(bench):
    model = "--model vit_imagenet10 --image-size 48 --patch-size 8 --optimizer muon --lr 0.003"
    return {
        augment: bench.train(
            augment, f"gevit train --data DATA/imagenette {model} --augment {augment} --epochs 15"
        )
        for augment in ("flip,shift", "flip,randaugment,mixup")
    }


def posthoc_tables(bench):
    from benchmarks.aggregator_tables import tables

    return tables(bench.data / "mnist", bench.checkpoints)


EXPERIMENTS = {
    experiment.__name__: experiment
    for experiment in (
        rotated_mnist,
        thousand_digits,
        upright_to_rotated,
        published_presets,
        posthoc_tables,
        pcam_hybrid,
        pcam_posthoc,
        patch_sizes,
        imagenette_vit,
    )
}


def main(
    name: str,
    data: Path = Path("data"),
    checkpoints: Path = Path("checkpoints"),
    work: Path = Path("runs"),
    out: Path = RESULTS,
):
    if name not in EXPERIMENTS:
        raise typer.BadParameter(f"choose from {', '.join(EXPERIMENTS)}")
    bench, started = Bench(data, work / name, checkpoints), time.perf_counter()
    result = EXPERIMENTS[name](bench)
    times = {"seconds": time.perf_counter() - started, "processor_seconds": sum(os.times()[:4])}
    write_json(
        out / f"{name}.json",
        environment() | times | {"seed": 0, "commands": bench.commands, "result": result},
    )


if __name__ == "__main__":
    typer.run(main)
