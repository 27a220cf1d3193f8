"""Copy an encoder file with its weight matrices in float16, as the files in `encoders/` store them."""

import argparse
from pathlib import Path

from handful._utils.tensor_file import open_tensor_file, write_tensor_file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("destination", type=Path)
    arguments = parser.parse_args()
    with open_tensor_file(arguments.source) as file:
        groups = {name: file.get_group(name) for name in {key.partition(".")[0] for key in file.tensors}}
        groups["encoder"] = {
            name: tensor.half() if tensor.ndim > 1 else tensor for name, tensor in groups["encoder"].items()
        }
        write_tensor_file(arguments.destination, file.header, groups, file.version)


if __name__ == "__main__":
    main()
