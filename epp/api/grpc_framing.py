"""How gRPC delimits messages in a stream of bytes."""

from struct import Struct

GRPC_PREFIX = Struct(">BI")
"""What precedes each gRPC message: whether it is compressed, and its length."""
