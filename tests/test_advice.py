"""Follows the advice that a refusal prints, as a user would type it."""

import re
import shlex
from pathlib import Path

import pytest

from conftest import draw_images

FROZEN = "--backbone identity"


def followed(command, advice):
    options = dict(re.findall(r"(--[\w-]+)(?: (?!--)(\S+))?", command))
    passed, _, left_out = re.split(r", (?:to|for|which) ", advice)[0].partition("leave out ")
    for name in re.findall(r"--[\w-]+", left_out):
        del options[name]
    further = []
    for name, value in re.findall(r"(--[\w-]+)(?: (?!--|and )(\S+))?", passed):
        if name == "--set":
            further += [name, value]
        else:
            options[name] = value
    return [*(word for pair in options.items() for word in pair if word), *further]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (f"--method protonet {FROZEN} --head ridge --split all", "trains its head 'ridge'"),
        (f"--method simpleshot {FROZEN} --split all", "trains its transform 'center'"),
        ("--method mahinet", "test split of six has 1"),
        ("--method mahinet --split all --ways 6", "needs coarse classes"),
        ("--method relationnet --split all --set head.hidden=4", "its backbone 'conv4' and head"),
        ("--method maml --protocol all-classes", "only each draw's shots"),
        (f"--method protonet {FROZEN} --protocol open-set", "need 10 classes"),
        (f"--method protonet {FROZEN} --protocol meta-dataset", "need 5 classes"),
        (f"--method protonet {FROZEN} --protocol supervised --split all", "holds out images"),
        (f"--method protonet {FROZEN} --split all --shots 50", "have fewer"),
        (f"--method protonet {FROZEN} --split all --ways 9", "need 9 classes"),
        ("--method classifier --split all --ways 2", "only its training classes"),
    ],
)
def test_each_way_out_of_a_refusal_works(cli, command, cause, monkeypatch):
    draw_images(Path("six"), "abcdef", side=8)
    refused = cli("run", "--dataset", "six", *shlex.split(command))
    assert (refused.status, cause in refused.err) == (2, True), refused.err
    ways_out = refused.err.strip().partition("Instead, ")[2].removesuffix(".").split("; or ")
    for advice in ways_out:
        assert advice and not (FROZEN in command and "--backbone" in advice)
        # A small budget and a backbone without a download stand in, and change no refusal.
        words = [re.sub("^timm/.*", "identity", word) for word in followed(command, advice)]
        words += [] if "--steps" in words else ["--steps", "1"]
        outcome = cli("run", "--dataset", "six", *words)
        assert outcome.status == 0, f"{advice}: {outcome.err}"
