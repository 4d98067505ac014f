import copy
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conftest import assert_rate, fastest, load, random_images, run, train_on
from hypothesis import given
from hypothesis import strategies as st

from densenet import DenseNet
from dropout import ARMS, Scheme
from harness import storage
from harness.datasets import ImageSet
from harness.run import Run
from train import Settings, learning_rate, reestimate_batchnorm


def test_the_defaults_are_the_papers_headline_run():
    s = Settings()
    assert (s.model, s.growth_rate, s.dataset) == ("densenet-bc-100", 12, "cifar10")
    assert s.dropout == Scheme("pre", "channel", "v3", 0.5) and s.batch_size == 64
    rates = [learning_rate(s, epoch, 50_000) for epoch in range(s.epochs)]
    assert rates == [0.1] * 150 + [0.01] * 75 + [0.001] * 75


@pytest.mark.parametrize("images, warm", [(50_000, 1), (5000, 6)])
def test_resnet_110_warms_up_for_the_epochs_that_hold_its_first_400_steps(images, warm):
    rates = [learning_rate(Settings(model="resnet-110"), epoch, images) for epoch in range(300)]
    assert rates == [0.01] * warm + [0.1] * (150 - warm) + [0.01] * 75 + [0.001] * 75


@pytest.mark.parametrize("plain", [True, False])
def test_a_step_is_nesterov_sgd_with_weight_decay_at_the_epochs_rate(plain, precision):
    model, data, grads = DenseNet(10), random_images(), {}
    form = fastest(model, data, 8, plain)
    velocity = {p: 0 for p in model.parameters()}
    for p in model.parameters():
        p.register_hook(lambda grad, p=p: grads.update({p: grad.clone()}))
    for rate in 0.1, 0.1, 0.01:
        before = {p: p.detach().clone() for p in model.parameters()}
        train_on(*form, [next(data.augmented_batches(8))], rate)
        for p, old in before.items():
            gradient = grads[p] + 1e-4 * old
            velocity[p] = 0.9 * velocity[p] + gradient
            expected = old - rate * (gradient + 0.9 * velocity[p])
            torch.testing.assert_close(p.detach(), expected, atol=3e-7, rtol=0)


def choices(data, batch_size):
    """Each batch's images, shifts and flips."""
    data.augment = lambda *plan: torch.stack(plan)
    return list(data.augmented_batches(batch_size))


@pytest.mark.parametrize(
    "count, batch_size, sizes",
    [(50_000, 64, {64: 781, 16: 1}), (129, 64, {64: 1, 65: 1}), (3, 1, {1: 3}), (9, 64, {9: 1})],
)
def test_an_epoch_shows_every_image_once_and_keeps_the_last_batch(count, batch_size, sizes):
    batches = [plan[0] for plan in choices(random_images(count), batch_size)]
    assert Counter(map(len, batches)) == sizes
    assert torch.equal(torch.cat(batches).sort().values, torch.arange(count))


def test_shifts_of_up_to_4_and_flips_are_uniform_and_independent():
    ((_, down, right, flip),) = choices(random_images(20_000, (32, 32, 1)), 20_000)
    assert len(set(zip(down.tolist(), right.tolist(), flip.tolist(), strict=True))) == 9 * 9 * 2
    for shift in range(-4, 5):
        assert_rate(down == shift, 1 / 9)
        assert_rate(right == shift, 1 / 9)
    assert_rate(flip == 1, 0.5)
    assert not choices(load("digits"), 797)[0][3].any()


@given(st.integers(0, 3), st.integers(-4, 4), st.integers(-4, 4), st.booleans())
def test_augmentation_normalises_then_flips_pads_with_zeros_and_crops(index, down, right, flip):
    data = random_images(4, (32, 24, 3))
    x = data.train_images.permute(0, 3, 1, 2).float()
    std, mean = torch.std_mean(x, (0, 2, 3), correction=0, keepdim=True)
    image = ((x - mean) / std)[index]
    if flip:
        image = image.flip(2)
    expected = F.pad(image, (4, 4, 4, 4))[:, 4 - down : 36 - down, 4 - right : 28 - right]
    images, labels = data.augment(*torch.tensor([[index], [down], [right], [flip]]))
    torch.testing.assert_close(images[0], expected, atol=1e-4, rtol=0)
    assert labels.tolist() == [index]


def test_all_arms_of_a_seed_share_weights_order_and_augmentation(monkeypatch):
    restore, augment, seen = Run.restore, ImageSet.augment, [[]]

    def note_weights(self, network, optimizer, precision):
        seen.append([network.stem.weight.detach().clone()])
        restore(self, network, optimizer, precision)

    def note_batch(self, *plan):
        seen[-1].append(torch.stack(plan))
        return augment(self, *plan)

    monkeypatch.setattr(Run, "restore", note_weights)
    monkeypatch.setattr(ImageSet, "augment", note_batch)
    for arm, seed in [*((arm, 0) for arm in ARMS), ("none", 1)]:
        run(f"--dropout={arm}", f"--seed={seed}", "--epochs=2", f"--out={arm}{seed}")
    none, standard, specialized, other_seed = (notes[:5] for notes in seen[1:])  # 2 batches each
    torch.testing.assert_close([standard, specialized], [none, none], atol=0, rtol=0)
    assert not torch.equal(none[1], none[3]), "each epoch is drawn anew"
    assert not any(map(torch.equal, none, other_seed, strict=True))


@pytest.mark.parametrize("plain", [True, False])
def test_reestimation_gives_the_statistics_of_the_unmasked_features(plain, precision):
    model, data = DenseNet(10, dropout=Scheme(schedule="uniform")), random_images(100)
    stem, batches = copy.deepcopy(model.stem), list(data.augmented_batches(64))
    reestimate_batchnorm(fastest(model, data, 64, plain)[0], batches)
    features = stem(torch.cat([images for images, _ in batches]))
    variance = model.blocks[0].layers[0][0].running_var  # with the masks on, it would be double
    torch.testing.assert_close(variance, features.var((0, 2, 3)), atol=0, rtol=0.02)


def test_the_network_learns_and_the_result_is_the_last_epochs_error(capsys, precision):
    run("--train-size=400", "--test-size=200", "--epochs=24", "--batch-size=32")
    log, config = storage.read_log(Path("run")), storage.read_config(Path("run"))
    assert [row.lr for row in log] == [0.1] * 12 + [0.01] * 6 + [0.001] * 6
    assert config.final.test_error == log[-1].test_error < 50  # guessing gives 90
    assert config.machines[0].precision == precision
    lines = capsys.readouterr().out.splitlines()
    assert sum(line.startswith("epoch ") for line in lines) == 24
    assert f"test error {log[-1].test_error:.2f}%" in lines[-1]
