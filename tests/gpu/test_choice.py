"""Machines whose GPU cannot be used in full."""

import subprocess

import pytest
import torch
from triton.runtime.interpreter import InterpretedFunction

from stapes.errors import StartupError
from stapes.ops import select
from stapes.ops.devices import CPU, claim_device

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def cards(monkeypatch):
    def install(built, *capabilities):
        answers = {
            "is_available": lambda: True,
            "device_count": lambda: len(capabilities),
            "get_arch_list": lambda: built,
            "get_device_capability": lambda card: capabilities[getattr(card, "index", card) or 0],
            "get_device_name": lambda card: f"Card {card}",
            "set_device": lambda card: None,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, answer)

    return install


def test_a_card_that_pytorch_has_no_code_for_is_passed_over_or_refused(cards, caplog):
    cards(CUDA_13, (6, 1))
    assert claim_device("auto", 0, 1) == CPU
    assert "Card 0 is sm_61" in caplog.text
    with pytest.raises(StartupError, match=r"sm_61.*needs sm_75"):
        claim_device("cuda", 0, 1)


def test_all_ranks_choose_alike_beside_one_old_card(cards):
    cards(CUDA_13, (9, 0), (7, 0))
    assert [claim_device("auto", rank, 2) for rank in (0, 1)] == [CPU, CPU]
    assert claim_device("auto", 0, 1) == torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("built", "capability"),
    [(CUDA_13, (7, 5)), (CUDA_13, (12, 1)), (["sm_50", "sm_90"], (6, 1)), (["gfx90a", "gfx942"], (9, 4))],
)
def test_a_card_that_it_has_code_for_is_used(cards, built, capability):
    cards(built, capability)
    assert claim_device("auto", 0, 1) == torch.device("cuda", 0)


@pytest.mark.parametrize(
    "fault", [None, RuntimeError("Failed to find C compiler"), subprocess.CalledProcessError(1, "gcc")]
)
def test_triton_is_used_only_if_it_can_launch(cards, monkeypatch, caplog, fault):
    def fail(*_, **__):
        raise fault

    cards(CUDA_13, (9, 0))
    monkeypatch.setattr(torch, "zeros", lambda *shape, device: torch.ones(shape))
    monkeypatch.setattr(select, "_can_launch_triton", select._can_launch_triton.__wrapped__)
    if fault:
        monkeypatch.setattr(InterpretedFunction, "run", fail)
    assert select.has_triton_kernels(torch.device("cuda", 0)) == (fault is None)
    assert ("a C compiler and Python's headers" in caplog.text) == (fault is not None)
