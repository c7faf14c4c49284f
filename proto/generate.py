"""Regenerates citadel/_proto from the definitions beside this file.

    python proto/generate.py [FOLDER]

Only messages are generated: servers use generic handlers, and clients call methods by path.
"""

import sys
from importlib.resources import files
from pathlib import Path

from grpc_tools import protoc

DEFINITIONS = Path(__file__).resolve().parent
PACKAGE = "citadel/_proto"


def generate(root: Path) -> int:
    """Writes the modules under root/citadel/_proto and returns protoc's exit status."""
    # Mapping the folder onto the package gives each file a name of our own in protobuf's
    # process-wide registry, where a bare "secret.proto" could clash.
    status: int = protoc.main(
        [
            "protoc",
            f"--proto_path={PACKAGE}={DEFINITIONS}",
            f"--proto_path={files('grpc_tools') / '_proto'}",
            f"--python_out={root}",
            f"--pyi_out={root}",
            *(f"{PACKAGE}/{path.name}" for path in sorted(DEFINITIONS.glob("*.proto"))),
        ]
    )
    return status


if __name__ == "__main__":
    sys.exit(generate(Path(sys.argv[1]) if sys.argv[1:] else DEFINITIONS.parent))
