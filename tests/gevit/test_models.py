import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from benchmarks.workloads import as_cuda_graph
from gevit import FusedGroupAttention, Group, create_model, load_model, save_model
from tests.helpers import COMPILED, device_for, error, needs_cuda


@pytest.mark.parametrize(
    ("name", "count"),
    [("gevit_rotmnist", 44_428), ("gevit_pcam", 207_034), ("gevit_cifar10", 3_001_808)],
)
def test_presets_have_the_published_size(name, count):
    assert sum(parameter.numel() for parameter in create_model(name).parameters()) == count


@pytest.mark.parametrize("backend", COMPILED)
@pytest.mark.parametrize(
    ("name", "group", "sizes"),
    [
        ("gevit_rotmnist", "C4", [(28, 28), (27, 27), (25, 30)]),
        ("gevit_rotmnist", "D4", [(28, 28), (27, 27), (25, 30)]),
        ("gevit_pcam", "C4", [(96, 96), (53, 53), (48, 59)]),
        ("gevit_pcam", "D4", [(48, 48), (49, 49), (48, 51)]),
        ("gevit_cifar10", "D1", [(8, 8), (7, 7), (6, 11)]),
    ],
)
def test_logits_are_invariant(name, group, sizes, backend):
    model = (
        create_model(name, group, backend=backend)
        .to(device_for(backend))
        .eval()
        .requires_grad_(False)
    )
    for size in sizes:
        images = torch.randn(2, model.config.in_channels, *size, device=device_for(backend))
        logits = model(images)
        assert error(logits[0], logits[1]) > 1e-3  # it does look at the image
        for element in range(1, len(Group(group))):
            assert error(model(Group(group).transform(images, element)), logits) < 1e-5


@pytest.mark.parametrize("backend", COMPILED)
def test_training_gives_the_same_loss_curve_as_the_reference(backend):
    device, curves = device_for(backend), []
    images, labels = (
        torch.randn(12, 2, 1, 12, 12, device=device),
        torch.randint(10, (12, 2), device=device),
    )
    for name in backend, "reference":
        torch.manual_seed(0)
        model = create_model("gevit_small", backend=name).to(device)
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.01), []
        for batch, targets in zip(images, labels, strict=True):
            loss = F.cross_entropy(model(batch), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        curves.append(torch.stack(losses))
    assert error(*curves) < 1e-4


@needs_cuda
def test_a_layer_trains_as_a_cuda_graph_of_its_own():
    layer = FusedGroupAttention("C4", 20, 10, 20, 9, 5).cuda()
    sample, maps = (torch.randn(2, 20, 4, 6, 6, device="cuda", requires_grad=True) for _ in "12")

    def results():
        out = layer(maps)
        return out.detach(), *torch.autograd.grad(out, (maps, layer.query.weight), out.detach())

    expected = results()
    torch.cuda.make_graphed_callables(layer, (sample,))
    assert all(map(torch.equal, results(), expected))


@needs_cuda
def test_a_cuda_graph_draws_a_new_mask_on_each_replay():
    model = create_model("gevit_rotmnist", value_dropout=0.0).cuda()
    images, seen = torch.randn(2, 1, 28, 28, device="cuda"), torch.zeros(2, 10, device="cuda")

    def step():
        model.zero_grad()
        logits = model(images)
        logits.sum().backward()
        seen.copy_(logits.detach())

    replay = as_cuda_graph(step)
    replay()
    first = seen.clone()
    replay()
    assert 1e-6 < error(seen, first) < 1
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_small_images_are_refused_and_empty_batches_pass():
    model = create_model("gevit_rotmnist").eval()
    assert model(torch.randn(1, 1, 22, 22)).shape == (1, 10)
    assert model(torch.randn(0, 1, 28, 28)).shape == (0, 10)
    with pytest.raises(ValueError, match="at least 22 pixels a side"):
        model(torch.randn(1, 1, 28, 21))


def test_a_saved_model_opens_whole(tmp_path):
    path = tmp_path / "model.safetensors"
    model = create_model("gevit_small", "D2", 3, 7, mean=(0.2,), std=(0.5,))
    save_model(model, path)
    for loaded in load_model(path), create_model("gevit_small", checkpoint=path):
        assert loaded.config == model.config
        assert all(map(torch.equal, loaded.state_dict().values(), model.state_dict().values()))
    assert list(tmp_path.iterdir()) == [path]
    with pytest.raises(ValueError, match="has preset='gevit_small', not 'gevit_pcam'"):
        create_model("gevit_pcam", checkpoint=path)
    with pytest.raises(ValueError, match=r"must end in \.safetensors"):
        save_model(model, tmp_path / "model.pt")


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "model.safetensors"
    path.write_bytes(b"old")

    def full_disk(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        save_model(create_model("gevit_small"), path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_a_state_dict_tells_its_own_settings(tmp_path):
    path, model = (
        tmp_path / "model.pt",
        create_model("gevit_rotmnist", "D2", 3, 7, mean=(0.25,), std=(0.5,)),
    )
    state = sorted(model.state_dict().items(), reverse=True)
    torch.save({f"_orig_mod.module.{name}": tensor for name, tensor in state}, path)
    assert create_model("gevit_rotmnist", checkpoint=path).config == model.config
    with pytest.raises(ValueError, match="has group='D2', not 'C4'"):
        create_model("gevit_rotmnist", "C4", checkpoint=path)
    with pytest.raises(ValueError, match="does not fit the model 'gevit_pcam'"):
        create_model("gevit_pcam", checkpoint=path)


@pytest.mark.parametrize("name", ["model.pt", "model.safetensors"])
@pytest.mark.parametrize("content", [b"", b"not a model", b"PK\x03\x04cut short"])
def test_damaged_files_are_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        create_model("gevit_small", checkpoint=tmp_path / name)


def test_other_mistakes_are_named(tmp_path):
    with pytest.raises(ValueError, match=r"unknown model 'vit'; choose from .*gevit_small"):
        create_model("vit")
    with pytest.raises(FileNotFoundError):
        create_model("gevit_small", checkpoint=tmp_path / "missing.pt")
    with pytest.raises(IsADirectoryError, match="is a folder"):
        load_model(tmp_path)
    save_file({}, tmp_path / "new.safetensors", {"gevit": json.dumps({"format_version": 99})})
    with pytest.raises(ValueError, match=r"has format 99.*upgrade gevit"):
        load_model(tmp_path / "new.safetensors")
