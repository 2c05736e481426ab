"""Generate the Python, command-line and HTTP references from the code. `make docs` runs this script."""

import dataclasses
import inspect
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal, get_args, get_origin

import click

import faceroute
from faceroute import errors
from faceroute.api.app import get_openapi_document
from faceroute.api.errors import STATUS_BY_ERROR_TYPE
from faceroute.cli import main as root_command
from faceroute.client import Client

Schema = dict[str, Any]

REFERENCE_DIRECTORY = Path(__file__).parent / "reference"
NOTICE = "<!-- Generated from the code by `make docs`. Do not edit. -->"
LINE_WIDTH = 120
#: An option that this many commands define identically is described only once.
MIN_COMMON_OPTION_COUNT = 3

#: The documented objects outside `faceroute.__all__`.
EXTRA_OBJECTS = (
    "faceroute.gallery.backup:backup",
    "faceroute.gallery.backup:restore",
    "faceroute.gallery.keys:Keys",
    "faceroute.gallery.records:Status",
    "faceroute.edge.door:Door",
    "faceroute.edge.door:Event",
    "faceroute.multimodal:Modality",
    "faceroute.multimodal:Comparison",
    "faceroute.multimodal:Verdict",
)
#: The classes whose constructors users call.
CONSTRUCTED_CLASS_NAMES = ("AttemptLimits", "Clip", "Door")
#: The documented members of the classes that also have members for use within the package.
DOCUMENTED_MEMBERS = {
    "Clip": (),
    "Door": ("identify", "check_badges"),
    "Keys": ("create", "list", "revoke", "authenticate"),
    "Ledger": ("record_truth",),
    "Probe": ("quality", "reasons", "reason_codes", "box", "eyes", "embedding"),
    "Template": ("dropped", "to_bytes", "from_bytes"),
    "Verifier": ("routes", "verify", "probe", "faces", "template"),
}


def unwrap_text(text: str | None) -> str:
    """Return `text` on one line, without click's backspace markers."""
    return " ".join((text or "").replace("\b", "").split())


def format_item(label: str, description: str | None = None) -> str:
    """Return a list item that shows `label` as code, followed by any `description`."""
    return f"- `{label}`: {unwrap_text(description)}" if description else f"- `{label}`"


def format_names(names: Iterable[str]) -> str:
    """Return `names` as code spans, separated by commas."""
    return ", ".join(f"`{name}`" for name in names)


def join_blocks(title: str, blocks: Iterable[str]) -> str:
    """Return a page with the non-empty `blocks`, whose lines are wrapped at `LINE_WIDTH`."""
    text = "\n\n".join(block for block in (f"# {title}", NOTICE, *blocks) if block)
    wrapper = textwrap.TextWrapper(LINE_WIDTH, break_long_words=False, break_on_hyphens=False)
    lines = []
    for line in text.splitlines():
        wrapper.subsequent_indent = "  " if line.startswith("- ") else ""
        lines.append(wrapper.fill(line))
    return "\n".join(lines) + "\n"


def format_signature(name: str, function: Any) -> str:
    """Return the call signature of `function` under `name`, without `self` and type annotations."""
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


def get_class_docstring(cls: type) -> str:
    """Return the docstring of `cls`, ignoring the signature that `dataclass` substitutes for a missing one."""
    docstring = cls.__doc__ or ""
    return "" if docstring.startswith(f"{cls.__name__}(") else unwrap_text(docstring)


def read_field_comments(cls: type) -> dict[str, str]:
    """Return the allowed values and the `#:` comment of each field that the dataclass `cls` itself declares."""
    if not dataclasses.is_dataclass(cls):
        return {}
    declarations = re.findall(r"((?:^    #:.*\n)*)^    ([a-z]\w*): ", inspect.getsource(cls), re.MULTILINE)
    field_types = {field.name: field.type for field in dataclasses.fields(cls)}
    comments = {}
    for comment, name in declarations:
        if name in field_types:
            comments[name] = comment.replace("#:", "")
            if get_origin(field_types[name]) is Literal:
                comments[name] = f"One of {format_names(get_args(field_types[name]))}. {comments[name]}"
    return comments


def list_member_names(cls: type) -> list[str]:
    """Return the names of the documented fields, properties and methods of `cls`, in source order."""
    if cls.__name__ in DOCUMENTED_MEMBERS:
        return list(DOCUMENTED_MEMBERS[cls.__name__])
    if dataclasses.is_dataclass(cls):
        return list(read_field_comments(cls))
    return [name for name in vars(cls) if not name.startswith("_")]


def render_class(cls: type) -> Iterator[str]:
    """Yield the description of `cls` and the list of its members."""
    if cls.__name__ in CONSTRUCTED_CLASS_NAMES:
        yield f"`{format_signature(cls.__name__, cls)}`"
    yield get_class_docstring(cls)
    field_comments = read_field_comments(cls)
    items = []
    plain_fields = []
    for name in list_member_names(cls):
        if field_comments.get(name):
            items.append(format_item(name, field_comments[name]))
        elif name in field_comments:
            plain_fields.append(name)
        elif isinstance(member := getattr(cls, name), property | cached_property):
            items.append(format_item(name, member.__doc__))
        else:
            items.append(format_item(format_signature(name, member), member.__doc__))
    if plain_fields:
        items.append(f"- {format_names(plain_fields)}")
    yield "\n".join(items)


def list_error_classes() -> list[type[errors.Error]]:
    """Return the subclasses of `Error` in `faceroute.errors`, in source order."""
    classes = [value for value in vars(errors).values() if inspect.isclass(value)]
    return [cls for cls in classes if issubclass(cls, errors.Error) and cls is not errors.Error]


def render_python_reference() -> str:
    """Return the page that describes the library."""
    objects = {name: getattr(faceroute, name) for name in faceroute.__all__ if name != "Error"}
    objects = dict(sorted(objects.items(), key=lambda item: inspect.isclass(item[1])))
    blocks = ["Import these names from `faceroute`, unless a section names another module."]
    for path in (*objects, *EXTRA_OBJECTS):
        module_name, _, name = path.rpartition(":")
        value = resolve_name(path) if module_name else objects[name]
        blocks.append(f"## {name}")
        if module_name:
            blocks.append(f"In `{module_name}`.")
        if inspect.isclass(value):
            blocks.extend(render_class(value))
        else:
            blocks.append(f"`{format_signature(name, value)}`")
            blocks.extend(map(unwrap_text, inspect.getdoc(value).split("\n\n")))

    client_calls = [format_signature(name, getattr(Client, name)) for name in list_member_names(Client)]
    blocks.append("## Client")
    blocks.append(
        f"`faceroute.client.{format_signature('Client', Client)}` calls the [HTTP endpoints](http.md) "
        f"with these methods: {format_names(client_calls)}."
    )
    blocks.append("## Errors")
    blocks.append("These classes are in `faceroute.errors`. Each derives from `Error`, and has a stable `code`.")
    blocks.append("\n".join(format_item(cls.__name__, cls.__doc__) for cls in list_error_classes()))
    return join_blocks("Python reference", blocks)


def iterate_commands(group: click.Group, prefix: str = "") -> Iterator[tuple[str, click.Command]]:
    """Yield the full name and the definition of every command under `group`."""
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from iterate_commands(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


def render_options(command: click.Command) -> dict[str, str]:
    """Return the list item of each option of `command`, keyed by the option's first flag."""
    context = click.Context(command)
    items = {}
    for option in command.params:
        record = option.get_help_record(context) if isinstance(option, click.Option) else None
        if record:
            usage, description = record
            items[option.opts[0]] = format_item(usage.removesuffix(" RANGE"), description)
    return items


def render_cli_reference() -> str:
    """Return the page that describes every command and option."""
    commands = dict(iterate_commands(root_command))
    options = {name: render_options(command) for name, command in commands.items()}
    counts = Counter(item for items in options.values() for item in items.values())
    common_items = [item for item, count in counts.items() if count >= MIN_COMMON_OPTION_COUNT]
    blocks = [
        unwrap_text(root_command.help),
        "## Common options",
        "\n".join(common_items),
    ]
    for name, command in commands.items():
        context = click.Context(command)
        arguments = [piece for parameter in command.params for piece in parameter.get_usage_pieces(context)]
        common_flags = [f"[{flag}]" for flag, item in options[name].items() if item in common_items]
        blocks.append(f"## {name}")
        blocks.append(f"`{' '.join(['faceroute', name, *arguments, *common_flags])}`")
        blocks.append(unwrap_text(command.help))
        blocks.append("\n".join(item for item in options[name].values() if item not in common_items))
    return join_blocks("Command-line reference", blocks)


def resolve_schema(schema: Schema, document: Schema) -> Schema:
    """Return the component of `document` that `schema` refers to, or `schema` itself if it is no reference."""
    if "$ref" in schema:
        return document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    return schema


def list_request_fields(operation: Schema, document: Schema) -> list[str]:
    """Return the names of the query and body fields of `operation`. The name of a required field ends in "*"."""
    names = []
    for parameter in operation["parameters"]:
        if parameter["in"] == "query":
            names.extend(parameter["schema"].get("properties", [parameter["name"]]))
    if "requestBody" in operation:
        body = resolve_schema(operation["requestBody"]["content"]["application/json"]["schema"], document)
        names.extend(f"{name}*" if name in body.get("required", ()) else name for name in body["properties"])
    return names


def format_record_link(record_name: str) -> str:
    """Return a link to the section of the Python reference that describes `record_name`."""
    return f"[{record_name}](python.md#{record_name.lower()})"


def describe_response(operation: Schema, document: Schema) -> str:
    """Return the successful response of `operation`: a link to its record, its fields, its media type or its status."""
    if "200" not in operation["responses"]:
        return "status 204"
    ((media_type, content),) = operation["responses"]["200"]["content"].items()
    record_name = content["schema"].get("$ref", "").rpartition("/")[2]
    if record_name in faceroute.__all__:
        return format_record_link(record_name)
    properties = resolve_schema(content["schema"], document).get("properties")
    if not properties:
        return f"`{media_type}`"
    descriptions = []
    for name, schema in properties.items():
        element = resolve_schema(schema.get("items", {}), document)
        if element.get("title") in faceroute.__all__:
            descriptions.append(f"`{name}` (a list of {format_record_link(element['title'])})")
        elif "properties" in element:
            descriptions.append(f"`{name}` (each with {format_names(element['properties'])})")
        else:
            descriptions.append(f"`{name}`")
    return ", ".join(descriptions)


def render_http_reference() -> str:
    """Return the page that describes every endpoint, request field and error code."""
    document = get_openapi_document()
    endpoint_items = []
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            sentences = [operation["summary"], operation["description"]]
            fields = list_request_fields(operation, document)
            if fields:
                sentences.append(f"Takes {format_names(fields)}.")
            sentences.append(f"Returns {describe_response(operation, document)}.")
            endpoint_items.append(format_item(f"{method.upper()} {path}", " ".join(sentences)))

    codes_by_status = defaultdict(list)
    for error_class, status in STATUS_BY_ERROR_TYPE.items():
        codes_by_status[status].append(error_class.code)
    status_items = [f"- {status}: {format_names(codes)}" for status, codes in sorted(codes_by_status.items())]
    blocks = [
        "[The HTTP service](../operations/service.md) explains keys, encodings and limits.",
        "## Endpoints",
        "An asterisk marks a required field. `GET /openapi.json` gives each field's type and meaning.",
        "\n".join(endpoint_items),
        "## Errors",
        'An error response is `{"error": {"code": "...", "message": "..."}}`. 429 and 503 include `Retry-After`.',
        "\n".join(status_items),
        "Other faceroute errors, such as `storage_unavailable`, have status 503. A generic HTTP error has the name "
        "of its status as its code, such as `bad_request`, `unauthorized`, `not_found` or `request_entity_too_large`.",
    ]
    return join_blocks("HTTP reference", blocks)


@click.command()
@click.argument("output_directory", type=click.Path(path_type=Path), default=REFERENCE_DIRECTORY)
def write_references(output_directory: Path) -> None:
    """Write python.md, cli.md and http.md to OUTPUT_DIRECTORY, by default docs/reference."""
    pages = {
        "python.md": render_python_reference(),
        "cli.md": render_cli_reference(),
        "http.md": render_http_reference(),
    }
    for file_name, text in pages.items():
        (output_directory / file_name).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    write_references()
