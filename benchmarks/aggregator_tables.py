"""The study's post-hoc tables: each aggregator in each regime, around three ViTs."""

import copy
from dataclasses import replace

import torch

from gevit import create_model
from gevit.data import Request, load_data
from gevit.training import Recipe, accuracy, fit, make_accelerator
from posthoc import Invariant, finetune
from posthoc.aggregators import LEARNED
from posthoc.finetuning import OnFeatures, Wrapped, default_recipe, freeze, trainee_for

GROUP = "C16"
AGGREGATES = "mean", "max", "most_likely", "most_certain", *LEARNED
TRAIN, VALIDATION, TEST = 3000, 2000, 2000  # digits, each of which is 16 passes of the ViT
WHOLE_TRAIN, WHOLE_VALIDATION = 1500, 300  # where the ViT trains too, and runs anew for each row


def table(model, data):
    """The backbone's features are computed once, for all the runs that leave it frozen."""
    data = replace(
        data,
        train=data.train[:TRAIN],
        validation=data.validation[:VALIDATION],
        test=data.test[:TEST],
    )
    wrapped = Wrapped(Invariant(model.eval(), GROUP, "select"))
    recipe = Recipe(**default_recipe("head"))
    _, features = trainee_for(wrapped, data, recipe, "head")
    test = trainee_for(
        wrapped, replace(data, train=data.test, validation=data.test[:1]), recipe, "head"
    )[1].train
    with torch.no_grad():
        sample = wrapped.invariant.views(torch.zeros(1, 1, 28, 28))

    scores = {"plain": accuracy(model, data.test, 64)}
    for aggregate in AGGREGATES:
        for regime in "none", "head":
            torch.manual_seed(0)
            invariant = Invariant(copy.deepcopy(model), GROUP, aggregate)
            rest = OnFeatures(invariant, sample)
            if regime == "head" or aggregate in LEARNED:
                freeze(invariant, regime)
                fit(rest, features, recipe, make_accelerator(), from_trained=True)
            scores[f"{aggregate}, {regime}"] = accuracy(rest.eval(), test, 64)

    few = replace(
        data, train=data.train[:WHOLE_TRAIN], validation=data.validation[:WHOLE_VALIDATION]
    )
    for aggregate in "mean", *LEARNED:
        torch.manual_seed(0)
        invariant = Invariant(model, GROUP, aggregate)
        whole = finetune(invariant, few, "whole", batch_size=16, learning_rate=3e-4)
        scores[f"{aggregate}, whole"] = accuracy(Wrapped(whole), data.test, 64)
    return scores


def tables(mnist, checkpoints):
    """The ViT of upright digits is fine-tuned on upright ones too, as in the study."""
    rotated = load_data("rotmnist-generated", Request(trained_on=("mnist",)), mnist)
    upright = replace(load_data("mnist", root=mnist), test=rotated.test)
    few = load_data("rotmnist-generated", root=mnist, fraction=0.1)
    torch.manual_seed(0)
    own = create_model("vit_mnist", mean=few.mean, std=few.std)
    recipe = Recipe(150, 32, 0.003, augment=few.augment)
    quick = replace(few, validation=few.validation[:WHOLE_VALIDATION])
    fit(own, quick, recipe, make_accelerator())
    published = {
        name: create_model("vit_mnist", checkpoint=checkpoints / name)
        for name in ("vit_rotmnist.pt", "vit_mnist.pt")
    }
    return {
        "vit_rotmnist.pt": table(published["vit_rotmnist.pt"], rotated),
        "vit_mnist.pt": table(published["vit_mnist.pt"], upright),
        "1,000 digits": table(own, few),
    }
