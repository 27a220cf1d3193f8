"""The HTTP routes, and the batching of concurrent predictions."""

import asyncio
import json
from concurrent.futures import Executor, Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import torch
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.staticfiles import StaticFiles

from handful._utils.formatting import format_data_url
from handful.classifier.prediction import Prediction
from handful.classifier.serialization import serialize_model
from handful.data.decoding import ImageBytes, ImageInput, create_thumbnail
from handful.data.labels import normalize_label
from handful.errors import HandfulError
from handful.explain.saliency import SaliencyError
from handful.explain.visualization import render_overlay
from handful.serve.workspace import NotReadyError, Workspace
from handful.version import __version__

# The media types are explicit, since Windows would take them from its registry.
_STATIC_FILES = {
    "/": ("index.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}


class PredictionBatcher:
    """Predicts the images of concurrent requests together, one batch on each of the executor's threads."""

    def __init__(self, workspace: Workspace, executor: Executor) -> None:
        self.workspace, self.executor = workspace, executor
        self._queue: SimpleQueue[tuple[ImageInput, Future[Prediction]]] = SimpleQueue()

    async def predict(self, image: ImageInput) -> Prediction:
        future: Future[Prediction] = Future()
        future.set_running_or_notify_cancel()  # A client that disconnects must not fail the batch.
        self._queue.put((image, future))
        self.executor.submit(self._process_batch)
        return await asyncio.wrap_future(future)

    def _process_batch(self) -> None:
        batch = []
        with suppress(Empty):
            for _ in range(self.workspace.engine.batch_size):
                batch.append(self._queue.get_nowait())
        if not batch:
            return
        results: list[Prediction | Exception]
        try:
            model = self.workspace.get_model()
            with torch.inference_mode():
                results = [*model.predict_batch(list(enumerate(image for image, _ in batch)))]
        except Exception as error:  # Every request of the batch must receive it.
            results = [error] * len(batch)
        for (_, future), result in zip(batch, results, strict=True):
            if isinstance(result, Exception):
                future.set_exception(result)
            else:
                future.set_result(result)


def create_app(workspace: Workspace, executor: Executor) -> Starlette:
    batcher = PredictionBatcher(workspace, executor)
    static_files = StaticFiles(packages=[(__package__, "page")])

    async def get_static_file(request: Request) -> Response:
        name, media_type = _STATIC_FILES[request.scope["path"]]
        response = await static_files.get_response(name, request.scope)
        response.headers["content-type"] = f"{media_type}; charset=utf-8"
        return response

    async def get_health(_: Request) -> Response:
        return _build_json_response({"status": "ok", "ready": workspace.is_ready, "version": __version__})

    async def predict_image(request: Request) -> Response:
        return _build_json_response((await batcher.predict(await _read_single_upload(request))).to_row())

    async def explain_image(request: Request) -> Response:
        image = await _read_single_upload(request)
        row = (await batcher.predict(image)).to_row()
        return _build_json_response(row | await run_in_threadpool(render_thumbnails, image))

    def render_thumbnails(image: ImageInput) -> dict[str, str | None]:
        heatmap_url = None
        with suppress(SaliencyError):  # The page still shows the prediction of a user's network.
            explanation = workspace.explain_image(image)
            heatmap_url = format_data_url(
                create_thumbnail(render_overlay(explanation.image, explanation.heat))
            )
        image_url = format_data_url(create_thumbnail(image, workspace.support_set.intensity_scale))
        return {"picture": image_url, "heat_map": heatmap_url}

    async def add_examples(request: Request) -> Response:
        images, label = await _read_uploads(request), request.query_params.get("label", "")
        update = await run_in_threadpool(workspace.add_examples, [*images], label)
        content: dict[str, Any] = {"added": len(update.added)}
        if update.moved:
            content["moved"] = [
                {"name": example.file_name, "from": normalize_label(example.label)}
                for example in update.moved
            ]
        if update.clipping_warnings:
            content["notes"] = update.clipping_warnings
        return _build_json_response(content)

    def remove_examples(request: Request) -> Response:
        workspace.remove_examples(request.query_params.get("label", ""), request.query_params.get("id"))
        return Response(status_code=204)

    def get_thumbnail(request: Request) -> Response:
        content = workspace.get_thumbnail(request.path_params["id"])
        return Response(content, 200 if content else 204, media_type="image/jpeg")

    def download_model(request: Request) -> Response:
        model = workspace.get_model()
        headers = {"Content-Disposition": 'attachment; filename="model.safetensors"'}
        response = Response(serialize_model(model), 200, headers, "application/octet-stream")
        if request.method == "GET":
            workspace.saved_support_set = model.support_set
        return response

    routes = [
        *(Route(path, get_static_file) for path in _STATIC_FILES),
        Route("/health", get_health),
        Route("/predict", predict_image, methods=["POST"]),
        Route("/explain", explain_image, methods=["POST"]),
        Route("/classes", lambda _: _build_json_response(workspace.get_state())),
        Route("/examples", add_examples, methods=["POST"]),
        Route("/examples", remove_examples, methods=["DELETE"]),
        Route("/examples/{id}", get_thumbnail),
        Route("/model", download_model),
    ]
    handled_errors = (HandfulError, HTTPException, ClientDisconnect)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(handled_errors, _build_error_response))


async def _read_uploads(request: Request) -> list[ImageBytes]:
    """Return the files of a form, or else the body as one image."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return [ImageBytes("upload", await request.body())]
    async with request.form() as form:
        files = [part for _, part in form.multi_items() if isinstance(part, UploadFile)]
        if not files:
            raise HandfulError("The form holds no file. With curl, write -F file=@photo.jpg.")
        return [ImageBytes(file.filename or "upload", await file.read()) for file in files]


async def _read_single_upload(request: Request) -> ImageBytes:
    images = await _read_uploads(request)
    if len(images) > 1:
        raise HandfulError(f"The request must hold one image, got {len(images)}.")
    return images[0]


def _build_error_response(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _build_json_response({"error": error.detail}, error.status_code)
    return _build_json_response({"error": str(error)}, 409 if isinstance(error, NotReadyError) else 400)


def _build_json_response(content: dict[str, Any], status_code: int = 200) -> Response:
    """Encode as ASCII, since a name from the file system may not be valid Unicode."""
    return Response(json.dumps(content), status_code, media_type="application/json")
