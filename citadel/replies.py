"""Bounded reads of what another server sends."""

import aiohttp


async def read_body(response: aiohttp.ClientResponse, limit: int) -> bytes:
    """Raises ValueError as soon as the body is over `limit` bytes."""
    data = bytearray()
    async for chunk in response.content.iter_any():
        data += chunk
        if len(data) > limit:
            raise ValueError(f"the reply is over the limit of {limit // 2**20} MiB")
    return bytes(data)
