"""The `surekern` command. Each subcommand imports what it needs when it runs."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import surekern
from surekern._cli.errors import CommandError
from surekern._extras import require_extra

FAMILIES = (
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
    "model",
    "scaling",
)
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        if options.extra:
            require_extra(options.extra, f"`surekern {options.command}`")
        options.run(options)
    except (CommandError, ModuleNotFoundError) as error:
        print(f"surekern: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="surekern", description=surekern.__doc__)
    parser.add_argument("--version", action="version", version=surekern.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    device = argparse.ArgumentParser(add_help=False)
    device.add_argument("--device", metavar="D", help="cpu, cuda or cuda:N (default: a GPU if there is one)")

    info = commands.add_parser("info", help="describe this build and machine")
    info.set_defaults(run=_info, extra=None)

    demo = commands.add_parser("demo", parents=[device], help="run each family once, beside PyTorch")
    demo.set_defaults(run=_demo, extra="torch")

    bench = commands.add_parser("bench", parents=[device], help="time the kernels against their peers")
    bench.add_argument("families", nargs="*", metavar="FAMILY", help=f"{', '.join(FAMILIES)} (default: all)")
    bench.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement here")
    bench.add_argument(
        "--plot", type=Path, metavar="FILE", help="also sweep widths and lengths, and draw the results here"
    )
    bench.set_defaults(run=_bench, extra="torch")

    generate = commands.add_parser("generate", parents=[device], help="stream text from a pretrained model")
    generate.add_argument("prompt")
    generate.add_argument(
        "--model", default=DEFAULT_MODEL, metavar="NAME_OR_FOLDER", help="default: %(default)s"
    )
    generate.add_argument("--max-tokens", type=int, default=128, metavar="N", help="default: %(default)s")
    generate.add_argument("--temperature", type=float, default=0.7, help="0 is greedy (default: %(default)s)")
    generate.add_argument("--top-p", type=float, default=0.9, help="default: %(default)s")
    generate.add_argument("--seed", type=int, help="default: a fresh one")
    generate.set_defaults(run=_generate, extra="transformers")
    return parser


def _info(options: argparse.Namespace) -> None:
    info = surekern.info()
    gpus = [f"{gpu['device']} {gpu['name']} ({gpu['compute_capability']})" for gpu in info["devices"]]
    print(f"surekern {info['version']}")
    print(f"CPU:      {info['instruction_set']}, {info['threads']} threads")
    print(f"CUDA:     {', '.join(info['cuda_architectures']) or 'not built (CPU only)'}")
    print(f"GPUs:     {', '.join(gpus) or 'none seen'}")
    print(f"headers:  {surekern.get_include()}")


def _demo(options: argparse.Namespace) -> None:
    from surekern._cli.bench import demo

    demo(options.device)


def _bench(options: argparse.Namespace) -> None:
    for family in options.families:
        if family not in FAMILIES:
            raise CommandError(f"there is no family {family!r}; choose from {', '.join(FAMILIES)}")
    families = list(dict.fromkeys(options.families or FAMILIES))
    if "model" in families:
        try:
            require_extra("transformers", "`surekern bench model`")
        except ModuleNotFoundError as error:
            if options.families:
                raise
            families.remove("model")
            print(f"surekern: one family is left out. {error}", file=sys.stderr)
    if options.plot:
        require_extra("plot", "`surekern bench --plot`")
    from surekern._cli.bench import bench

    bench(families, options.device, options.json, options.plot)


def _generate(options: argparse.Namespace) -> None:
    from surekern._cli.generate import generate

    settings = {"temperature": options.temperature, "top_p": options.top_p, "seed": options.seed}
    generate(options.prompt, options.model, options.device, options.max_tokens, settings)
