"""Handlers for the agent's socket that do not wait for ever for a call's first request, as gRPC's own would."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeAlias

import grpc

REQUEST_SECONDS = 30.0
Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"
Handler: TypeAlias = "grpc.RpcMethodHandler[bytes, bytes]"


def handler(serve: Callable[[bytes, Context], Awaitable[bytes | None]]) -> Handler:
    """`serve` gets the first request. It returns the only reply, or writes its replies itself."""

    async def handle(_: object, context: Context) -> None:
        try:
            async with asyncio.timeout(REQUEST_SECONDS):
                request = await context.read()
        except TimeoutError:
            await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "no request came")
        if isinstance(request, bytes) and (reply := await serve(request, context)) is not None:
            await context.write(reply)

    return grpc.stream_stream_rpc_method_handler(handle)
