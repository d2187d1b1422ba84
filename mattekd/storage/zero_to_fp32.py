"""Write this folder's newest checkpoint as plain fp32 weights, by way of `mattekd convert`.

    python zero_to_fp32.py . OUTPUT

Made by mattekd, and called as DeepSpeed's script of this name is.
"""

import argparse
import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint_dir", type=Path)
    parser.add_argument("output", type=Path, help="A folder, or a file of weights.")
    parser.add_argument("-t", "--tag", default="", help="An earlier checkpoint: step-00000500.")
    parser.add_argument("--safe_serialization", action="store_true", help="Write safetensors.")
    parser.add_argument("--max_shard_size", help="It has no effect: the result is one file.")
    parser.add_argument("-d", "--debug", action="store_true", help="It has no effect.")
    given = parser.parse_args()
    output = given.output
    if output.suffix not in (".bin", ".pth", ".pt", ".safetensors"):
        output /= "model.safetensors" if given.safe_serialization else "pytorch_model.bin"
    convert = [sys.executable, "-m", "mattekd", "convert", "--"]
    sys.exit(subprocess.call([*convert, given.checkpoint_dir / given.tag, output]))
