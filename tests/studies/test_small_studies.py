"""Each study at a small size, judged by the table that it writes."""

import pytest
import torch
from sklearn.datasets import load_digits

from bench.studies import data_accessed, michalewicz, rates, rosenbrock, sharpness, stability


def rows(folder, name):
    assert (folder / f"{name}.png").stat().st_size > 5000
    lines = [line for line in (folder / f"{name}.md").read_text().splitlines() if line[:1] == "|"]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]


def digits():
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    return images.float() / 16, labels


def test_michalewicz(tmp_path):
    michalewicz.study(tmp_path, starts=1, steps=8)
    lowest = {row[0]: float(row[2]) for row in rows(tmp_path, "michalewicz")}
    assert lowest["Full SFN"] < lowest["GD"] - 5


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", michalewicz.PAPER)
def test_michalewicz_is_within_two_of_the_papers_deviations(name):
    mean, deviation = michalewicz.PAPER[name]
    lowest = michalewicz.runs(name, 10, 100)[0].min(1).values
    assert float(lowest.mean()) == pytest.approx(mean, abs=2 * deviation)


def test_rosenbrock(tmp_path):
    rosenbrock.study(tmp_path, steps=20)
    steps = {row[0]: row[1] for row in rows(tmp_path, "rosenbrock")}
    assert (steps["Newton"], steps["Full SFN"], steps["GD"]) == ("15", "15", "over 20")


def test_stability(tmp_path):
    stability.study(tmp_path, steps=10, halvings=3)
    by_damping = [float(row[2]) for row in rows(tmp_path, "stability")[-4:]]
    assert by_damping[-1] > 10 * by_damping[0]


def test_data_accessed(tmp_path):
    images, labels = digits()
    data_accessed.study(tmp_path, data_accessed.Logistic(images, labels < 5), epochs=10)
    for row in rows(tmp_path, "data_accessed"):
        assert 0 < float(row[4]) < float(row[2])


def test_rates(tmp_path):
    rates.study(tmp_path, examples=200_000, seeds=2)
    fixed, geometric, faster = (float(row[3]) for row in rows(tmp_path, "rates"))
    assert fixed > 5 * geometric > 5 * faster


def test_sharpness(tmp_path):
    images, labels = digits()
    train, test = (images[:256], labels[:256]), (images[256:], labels[256:])
    sharpness.study(tmp_path, train, test, (32, 256), seeds=1)
    for _, sharp, accuracy in rows(tmp_path, "sharpness"):
        assert float(sharp.split()[0]) > 0 and float(accuracy.split()[0]) > 70
