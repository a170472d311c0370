"""The retrieval example, beside the same script on PyTorch's layer."""

import re
import sys
from pathlib import Path

import pytest
import torch
from two_tower import __main__ as example
from two_tower import ratings

SOURCE = Path(example.__file__).read_text()


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments, source=SOURCE):
        monkeypatch.setattr(sys, "argv", ["two_tower", *map(str, arguments)])
        exec(source, {"__name__": "__main__", "__package__": "two_tower"})
        return capsys.readouterr().out

    return run


def test_it_matches_stock_layers_and_learns(run):
    stock = SOURCE.replace("import recore.torch\n", "").replace("recore.torch.Embedding", "nn.Embedding")
    assert "recore" not in stock and SOURCE.count("recore") == 2
    ours, theirs = (run("--steps=200", "--log-every=1", source=source) for source in (SOURCE, stock))
    losses = [[float(it) for it in re.findall(r"loss (\S+)", output)] for output in (ours, theirs)]
    assert len(losses[0]) == 200 and losses[0] == pytest.approx(losses[1], abs=1e-4)
    learned, popular = map(float, re.search(r"hit rate at 10: (\S+), against (\S+)", ours).groups())
    assert learned > 2 * popular > 0


def test_the_hit_rate_counts_the_top_ten_that_a_user_has_not_had():
    # Item 0 scores best. The first two users hold out the 11th best, but the first has had the best.
    data = ratings.split(torch.tensor([[0, 0], [0, 10], [1, 19], [1, 10], [2, 19], [2, 9], [3, 5]]))
    assert example.hit_rate(torch.ones(4, 1), -torch.arange(20.0)[:, None], data) == 2 / 3
    assert example.hit_rate(torch.ones(4, 1), torch.ones(20, 1), data) == 0


@pytest.mark.parametrize(
    "text",
    [
        "7\t50\t4\t30\n8\t50\t5\t10\n7\t60\t3\t20\n",
        "7::50::4::30\n8::50::5::10\n7::60::3::20",
        "\ufeffuserId,movieId,rating,timestamp\r\n7,50,4.0,30\r\n\r\n8,50,5.0,10\r\n7,60,3.5,20\r\n,,,\r\n",
        "Ratings, 2024\nn;Time;Item ID;User ID\n;2024-03-01;50;7\n;2024-01-01;50;8\n;2024-02-01 10:00;60;7\n",
        'Export\nwho|what|stars|at\nann|"a|b"|4,5|30\nbob|"a|b"|5|10\nann|c||20\n',
        "# A comment, with 1 digit\n  7   50  1700000030\n  8   50  1700000010\n  7   60  1700000020\n",
    ],
)
def test_ratings_read_alike_in_any_usual_form(tmp_path, text):
    (path := tmp_path / "ratings").write_bytes(text.encode())
    assert ratings.read(path).tolist() == [[1, 0], [0, 1], [0, 0]]


@pytest.mark.parametrize("header", ["", "user,item\n"])
def test_without_times_the_file_gives_the_order(run, tmp_path, header):
    (path := tmp_path / "ratings").write_text(header + "ann,tea\nbob,tea\nann,jam\n")
    assert ratings.read(path).tolist() == [[0, 0], [1, 0], [0, 1]]
    assert re.search("2 users, 2 items, 2 ratings and 1 held out\nhit rate", run(path, "--steps=2"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has no ratings"),
        (b"user,item\n", "has no ratings"),
        (b"1,2\n3,4\n", "no user has two ratings"),
        (b"user,rating\n1,2\n1,3\n", "must name a user's column and an item's"),
        (b"1\n2\n", "found 1 fields"),
        (b"1,2,3,4,5\n", "a header that names them"),
        (b"1,2,3\n\n1,2\n1,2,3\n", ":3: found 2 fields"),
        (b"1,2\n,2\n1,3\n", ":2: the user or the item is empty"),
        (b"1,2,3\n1,2,good\n", ":2: the rating is 'good'"),
        (b"1,2,3,01/02/2024\n", ":1: the time is '01/02/2024'"),
        ("1,2\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_an_error_that_names_the_cause(run, tmp_path, content, message):
    (path := tmp_path / "ratings").write_bytes(content)
    with pytest.raises(SystemExit, match=re.escape(message)):
        run(path)
