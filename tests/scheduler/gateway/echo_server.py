"""The job behind the gateway in these tests. Its argument is a folder in which the test leaves signs."""

import asyncio
import gzip
import hashlib
import os
import sys
from pathlib import Path

from aiohttp import web

signs = Path(sys.argv[1])
routes = web.RouteTableDef()


@routes.get("/stream")
async def stream(request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    await response.write(b"first\n")
    try:
        while not (signs / request.query["until"]).exists():
            await asyncio.sleep(0.02)
    except asyncio.CancelledError:
        (signs / "caller-left").touch()
        raise
    if "break" in request.query:
        request.transport.close()
    else:
        await response.write(b"second\n")
    return response


@routes.get("/redirect")
async def redirect(request):
    raise web.HTTPFound(request.query["to"].replace("SELF", f"http://{request.host}"))


@routes.get("/zipped")
async def zipped(request):
    headers = [("Content-Encoding", "gzip"), ("Set-Cookie", "a=1"), ("Set-Cookie", "b=2")]
    return web.Response(status=418, body=gzip.compress(b"tea"), headers=headers)


@routes.get("/socket")
async def shout(request):
    socket = web.WebSocketResponse(protocols=["loud"])
    await socket.prepare(request)
    async for message in socket:
        if message.data == "bye":
            await socket.close(code=4001)
        else:
            await (socket.send_str if isinstance(message.data, str) else socket.send_bytes)(message.data.upper())
    return socket


@routes.route("*", "/{path:.*}")
async def echo(request):
    return web.json_response(
        {
            "job": os.environ["CUMULUS_JOB_ID"],
            "attempt": os.environ["CUMULUS_ATTEMPT"],
            "method": request.method,
            "target": request.raw_path,
            "headers": {name.lower(): value for name, value in request.headers.items()},
            "body": hashlib.sha256(await request.content.read()).hexdigest(),
        }
    )


app = web.Application()
app.add_routes(routes)
port = int(os.environ["CUMULUS_SERVICE_PORT"])
web.run_app(app, host="127.0.0.1", port=port, handler_cancellation=True, auto_decompress=False, shutdown_timeout=0.1)
