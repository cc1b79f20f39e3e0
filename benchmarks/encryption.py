"""Measures the libraries that could encrypt the traffic between hosts: ``python -m benchmarks.encryption``.

It needs ``pip install pyzmq grpcio iroh``. Run it under ``unshare -rn`` with loopback up, so that nothing can leave.
Each sends 512 MB in pieces of 128 kB to a receiver in the same process, so the time is that of both sides.
"""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from benchmarks.report import table
from lightning_distrain.tunnel import tokens

_PIECE, _PIECES = bytes(1 << 17), 4096


async def _with_ssl() -> None:
    client, server = tokens.tls_contexts(tokens.new())

    async def receive(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        for _ in range(_PIECES):
            await reader.readexactly(len(_PIECE))
        writer.close()

    listening = await asyncio.start_server(receive, "127.0.0.1", ssl=server, limit=2 * len(_PIECE))
    reader, writer = await asyncio.open_connection(*listening.sockets[0].getsockname(), ssl=client)
    for _ in range(_PIECES):
        writer.write(_PIECE)
        await writer.drain()
    await reader.read()


def _with_zmq() -> None:
    import zmq

    receiver, sender = (zmq.Context.instance().socket(kind) for kind in (zmq.PULL, zmq.PUSH))
    sender.curve_serverkey, receiver.curve_secretkey = zmq.curve_keypair()
    receiver.curve_server, (sender.curve_publickey, sender.curve_secretkey) = True, zmq.curve_keypair()
    sender.connect(f"tcp://127.0.0.1:{receiver.bind_to_random_port('tcp://127.0.0.1')}")
    threading.Thread(target=lambda: [sender.send(_PIECE, copy=False) for _ in range(_PIECES)]).start()
    for _ in range(_PIECES):
        receiver.recv(copy=False)


def _with_grpc() -> None:
    import grpc

    key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "localhost")])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, datetime(2000, 1, 1), datetime(2100, 1, 1))
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(pem)
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    handler = grpc.stream_unary_rpc_method_handler(lambda pieces, _: str(sum(1 for _ in pieces)).encode())
    server = grpc.server(ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("job", {"send": handler})])
    port = server.add_secure_port("localhost:0", grpc.ssl_server_credentials([(secret, certificate)]))
    server.start()
    channel = grpc.secure_channel(f"localhost:{port}", grpc.ssl_channel_credentials(certificate))
    channel.stream_unary("/job/send")(_PIECE for _ in range(_PIECES))
    server.stop(0)


async def _with_iroh() -> None:
    import iroh

    iroh.iroh_ffi.uniffi_set_event_loop(asyncio.get_running_loop())

    async def endpoint() -> Any:
        options = iroh.EndpointOptions(preset=iroh.preset_minimal(), bind_addr="127.0.0.1:0", alpns=[b"job"])
        return await iroh.Endpoint.bind(options)

    async def receive() -> None:
        connection = await (await (await receiver.accept_next()).accept()).connect()
        stream, left = await connection.accept_uni(), _PIECES * len(_PIECE)
        while left:
            left -= len(await stream.read(len(_PIECE)))

    receiver, sender = await endpoint(), await endpoint()
    receiving = asyncio.create_task(receive())
    connection = await sender.connect(receiver.addr(), b"job")
    stream = await connection.open_uni()
    for _ in range(_PIECES):
        await stream.write_all(_PIECE)
    await receiving


def _row(name: str, transfer: Callable[[], None]) -> list[str]:
    start, work = time.perf_counter(), time.process_time()
    transfer()
    megabytes = _PIECES * len(_PIECE) / 1e6
    return [
        name,
        *(f"{megabytes / each:,.0f} MB" for each in (time.perf_counter() - start, time.process_time() - work)),
    ]


def main() -> None:
    candidates = {
        "TLS 1.3 from `ssl`, in asyncio": lambda: asyncio.run(_with_ssl()),
        "pyzmq with CURVE": _with_zmq,
        "gRPC with TLS": _with_grpc,
        "iroh (QUIC)": lambda: asyncio.run(_with_iroh()),
    }
    print(table(["Library", "In a second", "In a second of CPU time"], [_row(*each) for each in candidates.items()]))


if __name__ == "__main__":
    main()
