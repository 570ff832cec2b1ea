"""Exports a pretrained model to MLIR for layout-compile.

python samples/models/export.py text-encoder -o encoder.mlirbc --parameters encoder.irpa --dynamic
layout-compile encoder.mlirbc --target=gfx942 -o encoder.vmfb
"""

from __future__ import annotations

import argparse
from pathlib import Path

try:
    import exporters
    from catalogue import SAMPLES
except ModuleNotFoundError as error:
    raise SystemExit(f"export.py: error: {error}; in the checkout, run: pip install '.[models]'") from None


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", choices=SAMPLES)
    parser.add_argument(
        "-o", dest="output", type=Path, required=True, help="MLIR bytecode, or text from onnx"
    )
    parser.add_argument("--exporter", choices=exporters.EXPORTERS, default="turbine")
    parser.add_argument("--parameters", type=Path, help="write the weights to this .irpa file (turbine only)")
    parser.add_argument("--batch", type=positive, default=2, help="default: 2")
    parser.add_argument("--length", type=positive, default=256, help="tokens or image patches; default: 256")
    parser.add_argument("--dynamic", action="store_true", help="leave the number of tokens open")
    parser.add_argument("--layers", type=positive, help="keep only the first layers")
    parser.add_argument("--attention", choices=("sdpa", "eager"), default="sdpa", help="eager spells it out")
    args = parser.parse_args()
    sample = SAMPLES[args.model]
    if args.parameters and args.exporter != "turbine":
        parser.error("--parameters needs --exporter=turbine")
    if args.dynamic and (sample.longest is None or args.length < 2):
        parser.error("--dynamic needs one of the text models, and a --length of at least 2")
    if sample.longest is not None and args.length > sample.longest:
        parser.error(f"--length is {args.length}, but {args.model} has only {sample.longest} positions")
    for path in (args.output, args.parameters):
        if path and not path.parent.is_dir():
            parser.error(f"cannot write '{path}': there is no folder '{path.parent}'")
        if path and path.is_dir():
            parser.error(f"cannot write '{path}': it is a folder")

    try:
        module = sample.load(args.layers, args.attention)
    except OSError as error:
        raise SystemExit(
            f"export.py: error: cannot load {sample.checkpoint}; its first use needs a connection to "
            f"Hugging Face: {error}"
        ) from None
    inputs = sample.inputs(module, args.batch, args.length)
    shapes = exporters.dynamic_length(inputs, sample.longest) if args.dynamic else None
    external = {"parameters": args.parameters} if args.parameters else {}
    exporters.EXPORTERS[args.exporter](module, inputs, args.output, shapes, **external)


if __name__ == "__main__":
    main()
