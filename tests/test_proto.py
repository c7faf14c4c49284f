import subprocess
import sys
from pathlib import Path

import pytest

from citadel._proto import ca_pb2

pytestmark = pytest.mark.slow

REPOSITORY = Path(__file__).parent.parent


def generated_modules(root):
    return {path.name: path.read_text() for path in (root / "citadel/_proto").glob("*_pb2.py*")}


def test_committed_modules_match_the_definitions(tmp_path):
    subprocess.run([sys.executable, REPOSITORY / "proto/generate.py", tmp_path], check=True)
    fresh = generated_modules(tmp_path)
    assert fresh
    assert generated_modules(REPOSITORY) == fresh, "run: python proto/generate.py"


def test_modules_share_a_process_with_other_protobuf_users():
    program = """
import spiffe, grpc_health.v1.health, grpc_reflection.v1alpha.reflection
from citadel._proto import ca_pb2, discovery_pb2, secret_pb2, workload_pb2
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, check=False)
    assert result.returncode == 0, result.stderr


def test_a_request_with_the_retired_second_field_still_parses():
    request = ca_pb2.IstioCertificateRequest.FromString(b"\x0a\x03csr\x12\x03old\x18\x3c")
    assert (request.csr, request.validity_duration) == ("csr", 60)
