"""The inspector's files. They hold no data, so they need no token: the page asks for one."""

from importlib.resources import files
from pathlib import PurePath

from aiohttp import web

from itemfold.cache.http.bodies import body_of, respond

TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)


def add_inspector(app: web.Application) -> None:
    bodies = {
        f"{folder}{file.name}": body_of(file.read_bytes(), f"{kind}; charset=utf-8")
        for folder in ("", "vendor/")
        for file in (files("itemfold") / f"inspector/{folder}").iterdir()
        if (kind := TYPES.get(PurePath(file.name).suffix))
    }

    async def serve(request: web.Request) -> web.StreamResponse:
        if (body := bodies.get(request.match_info.get("file", "index.html"))) is None:
            raise web.HTTPNotFound
        return await respond(request, body)

    async def restrict(_: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(
            {"Content-Security-Policy": POLICY, "X-Content-Type-Options": "nosniff", "Referrer-Policy": "no-referrer"}
        )

    app.router.add_get("/", serve)
    app.router.add_get("/inspector/{file:.+}", serve)
    app.on_response_prepare.append(restrict)
