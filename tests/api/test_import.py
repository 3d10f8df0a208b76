"""Importing the package is cheap, and is all that a saved program needs."""

import pytest
import torch

import complexnorm as cn
from tests.support.processes import run_python


@pytest.mark.parametrize("jit", ["0", "1"])
def test_import_builds_nothing_starts_nothing_and_loads_nothing_heavy(jit, tmp_path):
    code = """
        import sys
        import torch

        STARTS = ("subprocess.Popen", "os.system", "os.exec", "os.fork", "os.posix_spawn")
        started = []
        sys.addaudithook(lambda event, _: event in STARTS and started.append(event))
        for name in ("is_available", "device_count", "init", "_lazy_init"):
            setattr(torch.cuda, name, None)

        import complexnorm

        heavy = {"torch._dynamo", "torch.utils.cpp_extension", "setuptools", "sympy"}
        print(started, heavy & set(sys.modules), torch.cuda.is_initialized())
    """
    result = run_python(code, COMPLEXNORM_JIT=jit, TORCH_EXTENSIONS_DIR=str(tmp_path))
    assert result.stdout == "[] set() False\n"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.integration
def test_a_saved_program_runs_after_a_bare_import(tmp_path):
    norm, x = cn.ComplexBatchNorm1d(3, layout="last"), torch.randn(20, 3, 2)
    norm(3 * x + 1)
    program = torch.export.export(norm.eval(), (x,))
    assert "complexnorm.batch_norm" in program.graph_module.code
    torch.export.save(program, tmp_path / "program.pt2")
    torch.save((x, norm(x).detach()), tmp_path / "example.pt")
    run_python(f"""
        import torch, complexnorm
        x, y = torch.load({str(tmp_path / "example.pt")!r})
        program = torch.export.load({str(tmp_path / "program.pt2")!r})
        assert torch.equal(program.module()(x), y)
    """)
