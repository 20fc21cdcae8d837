"""S2: what a slim container lacks is found before any weights load."""

import os
import sysconfig
from pathlib import Path

import pytest
import torch

from tokenmill.config.settings import Settings
from tokenmill.errors import SettingsError
from tokenmill.runner.device import check_machine, check_triton_toolchain, choose_dtype


@pytest.fixture(autouse=True)
def complete_machine(tmp_path, monkeypatch):
    (tmp_path / "gcc").touch(mode=0o755)
    (tmp_path / "Python.h").touch()
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))


@pytest.mark.parametrize("missing, remedy", [("gcc", "install gcc"), ("Python.h", "python3-dev")])
def test_missing_tool_is_named_with_its_remedy(tmp_path, missing, remedy):
    check_triton_toolchain()
    (tmp_path / missing).unlink()
    with pytest.raises(SettingsError, match=f"{missing}.*{remedy}"):
        check_triton_toolchain()


def test_unwritable_kernel_cache_is_replaced_and_announced(tmp_path, caplog):
    (tmp_path / "cache").touch()  # a file, as permissions do not stop root
    check_triton_toolchain()
    replacement = Path(os.environ["TRITON_CACHE_DIR"])
    replacement.rmdir()
    assert f"{tmp_path / 'cache'} is not writable" in caplog.text


def test_gpu_that_is_not_there():
    with pytest.raises(SettingsError, match="device is 'cuda:99', but torch finds"):
        check_machine(Settings(device="cuda:99"))


@pytest.mark.parametrize(
    "device, stored, has_bfloat16, chosen",
    [
        ("cpu", torch.bfloat16, False, torch.float32),
        ("cpu", torch.bfloat16, True, torch.bfloat16),
        ("cpu", torch.float16, True, torch.float32),
        ("cuda", torch.float16, False, torch.float16),
        ("cuda", torch.float32, False, torch.bfloat16),
    ],
)
def test_automatic_dtype(monkeypatch, device, stored, has_bfloat16, chosen):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bfloat16)
    assert choose_dtype("auto", stored, torch.device(device)) == chosen
