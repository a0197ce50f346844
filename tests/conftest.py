import os
import signal
import socket
from contextlib import ExitStack

import pytest

# Without credentials, boto3 would query the EC2 instance metadata service.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

# A shell starts a background command with SIGINT ignored. Child processes inherit SIG_IGN, but not a handler.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, lambda *_: None)


@pytest.fixture
def reserve_port():
    """A factory of ports that no other test can get, and that refuse connections until the test listens."""
    with ExitStack() as stack:

        def bind_port():
            bound_socket = stack.enter_context(socket.socket())
            bound_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound_socket.bind(("127.0.0.1", 0))
            return bound_socket.getsockname()[1]

        yield bind_port
