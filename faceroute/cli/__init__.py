"""The `faceroute` command. A subcommand's module is imported only when that subcommand is used."""

import gc
import traceback
from importlib import import_module
from typing import Any

import click
import cv2

from faceroute.errors import Error
from faceroute.runtime.files import expire_cache
from faceroute.terminal import filter_standard_streams

#: Each section of `faceroute --help`, and each of its commands as "module:function" within this package.
SECTIONS = {
    "Photos": {
        "demo": "demo:run_demo",
        "verify": "photos:verify_probe",
        "identify": "photos:identify_probe",
        "quality": "photos:measure_quality",
        "faces": "photos:list_faces",
        "candidates": "photos:list_candidates",
    },
    "Subjects": {
        "enrol": "enrol:enrol_subjects",
        "subjects": "subjects:manage_subjects",
        "unlock": "subjects:clear_attempts",
    },
    "The service": {
        "serve": "serve:run_server",
        "edge": "edge:run_edge_device",
        "keys": "keys:manage_keys",
        "routes": "ledger:summarize_routes",
        "feedback": "ledger:record_feedback",
        "audit": "ledger:export_audit",
    },
    "Stored data": {
        "status": "gallery:show_status",
        "check": "gallery:check_gallery",
        "backup": "gallery:write_backup",
        "restore": "gallery:restore_backup",
        "rotate-key": "gallery:rotate_master_key",
        "clear-cache": "gallery:clear_cache",
    },
    "Bundles": {
        "train": "train:train_bundle",
        "evaluate": "evaluate:evaluate_bundle",
        "compare": "compare:compare_routes",
        "distill": "distill:distill_network",
        "move": "gallery:migrate_gallery",
        "rollback": "gallery:roll_back_gallery",
        "refresh": "gallery:refit_gallery",
    },
    "Modalities": {
        "fuse": "fuse:fit_fusion_policy",
    },
}
COMMAND_LOCATIONS = {name: location for section in SECTIONS.values() for name, location in section.items()}
COMMAND_ALIASES = {"enroll": "enrol"}


class CommandError(click.ClickException):
    """An error with exit status 2. click's default of 1 means "no match" here."""

    exit_code = 2


class LazyCommandGroup(click.Group):
    """The root group. It imports commands on demand, and reports every exception as a `CommandError`."""

    def main(self, *args: Any, **kwargs: Any) -> Any:
        """Run a command with control characters replaced in all its output, including errors and log lines."""
        with filter_standard_streams():
            return super().main(*args, **kwargs)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMAND_LOCATIONS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        name = COMMAND_ALIASES.get(cmd_name, cmd_name)
        return _import_command(name) if name in COMMAND_LOCATIONS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        name_width = max(map(len, COMMAND_LOCATIONS))
        for title, names in SECTIONS.items():
            rows = [(name.ljust(name_width), _import_command(name).get_short_help_str(80)) for name in names]
            with formatter.section(title):
                formatter.write_dl(rows)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise
        except (Error, OSError) as error:
            raise CommandError(str(error)) from error
        except KeyboardInterrupt as error:
            raise CommandError("interrupted") from error
        except Exception as error:
            raise CommandError(f"faceroute failed unexpectedly:\n{traceback.format_exc()}") from error


def _import_command(name: str) -> click.Command:
    module_name, function_name = COMMAND_LOCATIONS[name].split(":")
    return getattr(import_module(f"faceroute.cli.{module_name}"), function_name)


@click.group("faceroute", cls=LazyCommandGroup)
@click.version_option(package_name="faceroute")
def main() -> None:
    """Face verification that sends each photo to the cheapest route that will get it right.

    A command exits with status 0 on success and 2 on any error, unless its help lists other statuses. Progress goes to
    standard error. Put `--` before an id that starts with a dash.
    """
    if not gc.isenabled():  # The entry point disabled it for the imports, which are now complete.
        gc.freeze()
        gc.enable()
    cv2.setNumThreads(1)  # Parallelism is across photos, never within one.
    expire_cache()
