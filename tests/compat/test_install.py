"""`install()` changes what a process imports, so each test has a process of its own."""

import pytest

from helpers.programs import ROOT, run_python

# Peers of the benchmarks may be installed, and would keep their names.
WITHOUT_THE_ORIGINALS = """
        import sys
        sys.modules.update(dict.fromkeys(["flash_attn", "causal_conv1d", "mamba_ssm", "fla"]))
"""


def test_a_program_for_the_four_packages_runs():
    program = ROOT / ".ci" / "check_stand_ins.py"
    printed = run_python(f"{WITHOUT_THE_ORIGINALS}        import runpy; runpy.run_path({str(program)!r})")
    assert printed.startswith("The four stand-ins are right")


def test_an_installed_package_is_left_alone_and_the_others_have_versions(tmp_path):
    (tmp_path / "fla").mkdir()
    (tmp_path / "fla" / "__init__.py").write_text("is_real = True")
    (tmp_path / "mamba_ssm").mkdir()  # a mere folder
    code = f"""{WITHOUT_THE_ORIGINALS}
        del sys.modules["fla"], sys.modules["mamba_ssm"]
        sys.path[:] = [{str(tmp_path)!r}, *sys.path]
        import importlib.metadata, pickle, surekern
        for _ in range(2):
            assert surekern.compat.install() == ["flash_attn", "causal_conv1d", "mamba_ssm"]
        import fla, flash_attn.flash_attn_interface, mamba_ssm
        assert fla.is_real and flash_attn is surekern.compat.flash_attn
        function = flash_attn.flash_attn_interface.flash_attn_func
        assert pickle.loads(pickle.dumps(function)) is flash_attn.flash_attn_func
        assert importlib.metadata.packages_distributions()["flash_attn"] == ["flash-attn"]
        print(importlib.metadata.version("flash_attn"), importlib.metadata.version("mamba-ssm"))
    """
    assert run_python(code) == "2.8.3.post2 2.3.2.post1"


def test_transformers_runs_on_the_stand_ins(cuda):
    """It asks for these packages only on a GPU."""
    pytest.importorskip("transformers", reason="the transformers extra is not installed")
    code = f"""{WITHOUT_THE_ORIGINALS}
        import copy, torch, surekern.compat
        surekern.compat.install()
        from helpers.patched_models import CONFIGS, functions_called, padded_batch, random_model
        from helpers.tiny_models import tiny_config, tiny_model

        def logits(model, ids, mask):
            prompt = model(ids[:, :-1], attention_mask=mask[:, :-1], use_cache=True)
            name = "cache_params" if "mamba" in model.config.model_type else "past_key_values"
            seen = None if mask.all() else mask
            step = model(ids[:, -1:], attention_mask=seen, **{{name: prompt[1]}})
            return torch.cat([prompt.logits, step.logits], 1)[mask.bool()].float()

        ids, mask = padded_batch("left", "cuda")
        flash = random_model(CONFIGS["llama"](), "cuda", "flash_attention_2").half()
        plain = copy.deepcopy(flash)
        plain.set_attn_implementation("sdpa")
        found, called = functions_called(lambda: logits(flash, ids, mask))
        torch.testing.assert_close(found, logits(plain, ids, mask), rtol=0, atol=0.03)
        print(*sorted(called))

        for name in ("mamba", "mamba2", "qwen3_next"):
            model, everything = tiny_model(tiny_config(name)).cuda(), torch.ones_like(mask)
            with torch.no_grad():
                found, called = functions_called(lambda: logits(model, ids, everything))
                expected = model.cpu()(ids.cpu()).logits.flatten(0, 1)
            torch.testing.assert_close(found.cpu(), expected, rtol=2e-3, atol=2e-3)
            print(*sorted(called))
    """
    llama, *scans = (set(line.split()) for line in run_python(code).splitlines())
    assert llama == {"varlen_attention"}
    convolutions = {"causal_conv1d", "causal_conv1d_update"}
    mambas = convolutions | {"selective_scan", "selective_state_update"}
    assert scans == [mambas, mambas, convolutions | {"gated_delta_rule"}]
