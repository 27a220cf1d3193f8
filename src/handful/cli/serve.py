"""`handful serve`."""

from itertools import count
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from handful import defaults
from handful._utils.progress import show_progress
from handful.cli.options import EncoderName, Size, Weights
from handful.cli.output import print_result
from handful.errors import HandfulError


def serve(
    model_file: Annotated[
        Path | None, Argument(metavar="[MODEL]", help="A model to start from. It is never changed.")
    ] = None,
    port: Annotated[int, Option(min=0, max=65535, help="The port. 0 selects a free one.")] = defaults.PORT,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="Another host name to accept requests for.")
    ] = None,
    encoder: EncoderName = defaults.ENCODER,
    weights: Weights = None,
    size: Size = None,
) -> None:
    """Build, try and correct a classifier on a local page, and answer JSON requests."""
    if model_file and (encoder, weights, size) != (defaults.ENCODER, None, None):
        raise HandfulError("A model has its own encoder, so --encoder, --weights and --size do not apply.")

    from handful.classifier.serialization import load_model, save_model
    from handful.encoders.files import load_encoder
    from handful.heads.registry import make_head
    from handful.serve.server import create_listener, run_server
    from handful.serve.workspace import Workspace

    with create_listener(host, port) as listener, show_progress(False):
        if model_file:
            model = load_model(model_file)
            workspace = Workspace(model.encoder, model.head, model)
        else:
            workspace = Workspace(load_encoder(encoder, weights, size), make_head(defaults.HEAD))
        run_server(workspace, listener, [host, *(allow_host or ())], print_result)
    if workspace.is_ready and workspace.has_unsaved_changes:
        path = _find_unused_path(f"{model_file.stem if model_file else 'model'}-edited")
        save_model(workspace.get_model(), path)
        print_result(f"Saved the changes that were not downloaded as {path}")


def _find_unused_path(stem: str) -> Path:
    paths = (Path(f"{stem}{f'-{number}' if number > 1 else ''}.safetensors") for number in count(1))
    return next(path for path in paths if not path.exists())
