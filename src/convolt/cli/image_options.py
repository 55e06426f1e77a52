"""The options of every command that takes images."""

# Typer reads the annotations below at run time, so they are not postponed.

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import typer


class ImageOptions(NamedTuple):
    size: Annotated[
        str | None,
        typer.Option(
            help="HEIGHTxWIDTH for images, or one number. Default: the model's, else the image's."
        ),
    ] = None
    mean: Annotated[
        str | None,
        typer.Option(
            help="Per channel, for pixels in 0..1, as in 0.5,0.5,0.5. "
            "Default: ImageNet's, but 0 for YOLO."
        ),
    ] = None
    std: Annotated[
        str | None, typer.Option(help="Like --mean. Default: ImageNet's, but 1 for YOLO.")
    ] = None
    letterbox: Annotated[
        bool | None,
        typer.Option(
            "--letterbox/--stretch",
            help="Keep an image's proportions, and pad it with grey. Default: for YOLO only.",
            show_default=False,
        ),
    ] = None
    bgr: Annotated[
        bool, typer.Option("--bgr", help="Feed blue first. Give --mean and --std in that order.")
    ] = False


def taking_images(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer these options in place of a command's keyword `images`, which gathers them."""

    @functools.wraps(command)
    def gathering(**arguments: Any) -> None:
        images = ImageOptions(*map(arguments.pop, ImageOptions._fields))
        command(**arguments, images=images)

    own, shared = (inspect.signature(f, eval_str=True).parameters for f in (command, ImageOptions))
    parameters = [p for p in (*own.values(), *shared.values()) if p.name != "images"]
    vars(gathering)["__signature__"] = inspect.Signature(parameters)
    gathering.__annotations__ = {p.name: p.annotation for p in parameters}
    return gathering
