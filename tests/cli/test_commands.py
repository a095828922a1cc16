import json
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

import surekern as sk
from helpers.arrays import as_tuple
from helpers.programs import run_python
from surekern._bench import (
    attention,
    attention_training,
    backward,
    conv1d,
    decode,
    fmha,
    layer,
    logits,
    measure,
    model,
    norm,
    scaling,
    scan,
    stand_ins,
    topp,
)
from surekern._cli import main


@pytest.fixture
def tiny_benchmarks(monkeypatch):
    """Nothing here looks at speed, so shapes are small and timings short."""
    small = fmha.Problem(1, 256, 4, 2, 64, causal=True)
    for device in ("cpu", "cuda"):
        monkeypatch.setitem(norm.SHAPES, device, [(4, 64)])
        monkeypatch.setitem(backward.NORM_SHAPES, device, [(4, 64)])
        monkeypatch.setitem(conv1d.SHAPES, device, [(1, 8, 32)])
        monkeypatch.setitem(conv1d.UPDATE_SHAPES, device, [(2, 8)])
        monkeypatch.setitem(decode.SHAPES, device, [(2, 256)])
        monkeypatch.setitem(
            scan.SHAPES, device, {name: [(2, 40, 2, 2 if name == "delta rule" else 1)] for name in scan.KINDS}
        )
        monkeypatch.setitem(scan.UPDATE_BATCHES, device, [2, 1])
        monkeypatch.setitem(stand_ins.SIZES, device, stand_ins.Sizes(2, 32, 3, 64))
        monkeypatch.setitem(topp.SHAPES, device, [(2, 500)])
        monkeypatch.setitem(layer.HEADS, device, [(20, 4, 2, 64, 64)] * len(layer.HEADS[device]))
        monkeypatch.setitem(layer.WIDTHS, device, [(4, 64)])
        monkeypatch.setitem(logits.ROWS, device, [2])
        monkeypatch.setitem(scaling.USUAL, device, dict.fromkeys(scaling.USUAL[device], (1, 64)))
        sizes = {"layers": 2, "heads": 2, "kv_heads": 1, "head_size": 64, "mlp": 64, "vocabulary": 100}
        monkeypatch.setitem(model.SIZES, device, sizes)
        monkeypatch.setitem(model.PROMPTS, device, [(2, 20)])
        monkeypatch.setitem(model.CONTEXTS, device, [(2, 200)])
        monkeypatch.setitem(model.SCAN_SIZES, device, {"layers": 4, "width": 64})
        monkeypatch.setitem(model.SCAN_PROMPTS, device, (2, 20))
        monkeypatch.setitem(model.SCAN_CONTEXTS, device, (2, 9))
    monkeypatch.setattr(logits, "VOCABULARY", 1024)
    monkeypatch.setattr(scaling, "CHANNELS", 8)
    monkeypatch.setattr(norm, "OPTION_SHAPE", (4, 64))
    monkeypatch.setattr(norm, "SWEPT_WIDTHS", [500, 4099])
    monkeypatch.setattr(conv1d, "PACKED_LENGTHS", [30, 1, 9])
    monkeypatch.setattr(scan, "PACKED_LENGTHS", [30, 1, 9])
    monkeypatch.setattr(conv1d, "SWEPT_LENGTHS", [16, 1025])
    for name in ("CPU_PROBLEMS", "GPU_PROBLEMS", "OTHER_GPU_PROBLEMS"):
        monkeypatch.setattr(fmha, name, [small])
    for name in ("PROMPT", "LONG_PROMPT", "ENCODER"):
        monkeypatch.setattr(fmha, name, small)
    for name in ("CPU_PROBLEMS", "GPU_PROBLEMS"):
        monkeypatch.setattr(attention_training, name, [small])
    for name in ("BIASED", "SINGLE", "WIDE"):
        monkeypatch.setattr(
            attention_training, name, getattr(attention_training, name)._replace(batch=1, length=256)
        )
    monkeypatch.setattr(fmha, "PACKED_LENGTHS", [100, 500, 300])
    monkeypatch.setattr(decode, "UNEVEN", [768, 128, 128])
    monkeypatch.setattr(decode, "SERVED", (2, 256))
    monkeypatch.setattr(decode, "PROMPTS", [(1, 256)])
    monkeypatch.setattr(fmha, "WINDOW", 64)
    monkeypatch.setattr("torch.compile", lambda function, **_: function)
    for name in ("CHUNKS", "STEPS", "LATENT_STEPS", "INVARIANT_STEPS"):
        monkeypatch.setattr(attention, name, [getattr(attention, name)[0]._replace(batch=1, keys=1024)])
    for name in ("WIDE", "SINGLE", "MASKED", "SHARP"):
        monkeypatch.setattr(
            attention, name, getattr(attention, name)._replace(batch=1, queries=256, keys=256)
        )
    for name in ("SWEPT_QUERIES", "SWEPT_SIZES", "SWEPT_GROUPS"):
        monkeypatch.setattr(attention, name, [32, 64])
    monkeypatch.setattr(attention, "SWEPT_KEYS", 1024)
    monkeypatch.setattr(measure, "SETTLING_SECONDS", 0)
    monkeypatch.setattr(measure, "SUSTAINED_SECONDS", 0)
    monkeypatch.setattr(measure, "ROUNDS", 1)
    monkeypatch.setattr(measure, "MOST_SETS", 2)


def test_info_describes_the_build():
    printed = subprocess.run(
        [sys.executable, "-m", "surekern", "info"], capture_output=True, text=True
    ).stdout
    assert f"surekern {sk.__version__}" in printed
    assert sk.info()["instruction_set"] in printed
    assert ("CPU only" in printed) == (not sk.info()["cuda_architectures"])


@pytest.mark.usefixtures("tiny_benchmarks")
def test_bench_prints_a_table_a_family_and_writes_json(device, tmp_path, capsys):
    path = tmp_path / "bench.json"
    assert main(["bench", "--device", device, "--json", str(path)]) == 0
    printed, rows = capsys.readouterr().out, json.loads(path.read_text())["measurements"]
    assert {row["family"] for row in rows} == {
        "norm",
        "conv1d",
        "sampling",
        "logits",
        "layer",
        "attention",
        "decode",
        "scan",
        "backward",
        "scan-training",
        "stand-ins",
        "scaling",
        *["model"] * bool(find_spec("transformers")),
    }
    for row in rows:
        assert f"{row['family']}: microseconds" in printed
        assert row["shape"] in printed
        assert row["failed_peers"] == {}
        assert row["family"] != "scaling" or 1 <= row["work_growth"] <= 100
        assert min([row["surekern_us"], *row["peers_us"].values(), *row["variants_us"].values()]) > 0


@pytest.mark.usefixtures("tiny_benchmarks")
def test_bench_draws_its_sweeps_and_the_other_families(device, tmp_path):
    pytest.importorskip("matplotlib", reason="the plot extra is not installed")
    path = tmp_path / "bench.svg"
    assert main(["bench", "norm", "conv1d", "attention", "--device", device, "--plot", str(path)]) == 0
    words = "layer_norm", "width", "conv, time last", "length", "PyTorch eager"
    words += ("queries", "head size", "time over the limit") if device == "cuda" else ("speed-up over",)
    assert all(word in path.read_text() for word in words)


@pytest.mark.usefixtures("tiny_benchmarks")
def test_bench_does_not_time_a_wrong_result(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(sk, "rms_norm", lambda x, weight: x)
    path = tmp_path / "earlier.json"
    path.write_text("kept")
    assert main(["bench", "norm", "--device", "cpu", "--json", str(path)]) == 1
    assert "rms_norm at 4 x 64 is wrong" in capsys.readouterr().err
    assert path.read_text() == "kept"
    assert main(["bench", "conv1d", "norm", "--device", "cpu", "--json", str(path)]) == 1
    assert {row["family"] for row in json.loads(path.read_text())["measurements"]} == {"conv1d"}


@pytest.mark.usefixtures("tiny_benchmarks")
def test_bench_does_not_time_a_wrong_model(monkeypatch, capsys):
    pytest.importorskip("transformers", reason="the transformers extra is not installed")
    monkeypatch.setattr(sk, "attention", lambda q, *_, **options: q)
    assert main(["bench", "model", "--device", "cpu"]) == 1
    assert "prefill at 2 x 20 is wrong" in capsys.readouterr().err


@pytest.mark.parametrize("family", [norm, conv1d, scan], ids=["norm", "conv1d", "scan"])
@pytest.mark.usefixtures("tiny_benchmarks")
def test_the_peers_compute_what_we_do(family, device):
    for workload in family.workloads(torch.device(device)):
        inputs = workload.make_inputs()
        ours = workload.ours(*(array.clone() for array in inputs))
        for peer in workload.peers.values():
            theirs = peer(*(array.clone() for array in inputs))
            for one, other in zip(as_tuple(theirs), as_tuple(ours), strict=True):
                assert one.dtype == other.dtype
                rtol = max(0.05, torch.finfo(one.dtype).eps)
                torch.testing.assert_close(one.float(), other.float(), rtol=rtol, atol=0.1)


@pytest.mark.usefixtures("tiny_benchmarks")
def test_the_demo_has_a_row_for_each_family(device, capsys):
    assert main(["demo", "--device", device]) == 0
    printed = capsys.readouterr().out
    words = "rms_norm", "conv", "top-p", "attention", "Mamba-2", "delta rule", "error", "PyTorch µs"
    assert all(word in printed for word in words)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "matmul"], "there is no family 'matmul'; choose from norm, "),
        (["bench", "--device", "tpu"], "--device is 'tpu', but must be cpu, cuda or cuda:N"),
        (["demo", "--device", "cuda:99"], "cannot use cuda:99: "),
        (["bench", "--json", "/no/such/folder/bench.json"], "cannot write /no/such/folder/bench.json"),
        (["bench", "--plot", "bench.doc"], "cannot draw bench.doc: its name must end in .png"),
        (["generate", "Hi", "--top-p", "3"], "top_p is 3, but must be from 0 to 1"),
        (["generate", ""], "the prompt is empty"),
        (["generate", "Hi", "--model", "/no/such/folder"], "pass --model FOLDER"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_mistake_gets_a_message_and_no_traceback(arguments, message, capsys):
    if arguments[0] == "generate":
        pytest.importorskip("transformers", reason="the transformers extra is not installed")
    assert main(arguments) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "extra"),
    [(["generate", "Hi"], "transformers"), (["bench", "model"], "transformers"), (["demo"], "torch")],
)
def test_a_missing_extra_says_what_to_install(command, extra):
    code = f"""
        import sys
        sys.modules["{extra}"] = None
        sys.stderr = sys.stdout
        from surekern._cli import main
        print(main({command}))
    """
    assert run_python(code).endswith(f'run: pip install ".[{extra}]"\n1')
