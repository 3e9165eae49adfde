"""Commands that keep a store up to date by themselves, and one that checks what they need."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from metarank_cli import options
from metarank_cli.options import command
from metarank_cli.terminal import answer, print_json, say

if TYPE_CHECKING:
    from metarank_core.settings import Settings


@command("Run it for a team", *options.REFRESH_SETTINGS)
def serve(
    settings: Settings,
    host: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Default: 127.0.0.1. Any other needs PREFECT_SERVER_API_AUTH_STRING."),
    ] = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="Default: 4200. 0 takes a free one.")] = None,
    home: Annotated[
        Path | None,
        typer.Option(file_okay=False, help="Keeps the password, runs and logs. Default: in your data folder."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Answer what lands in the store's inbox, and refresh and refit on a schedule, with Prefect's UI and a cluster."""
    from metarank_deployments import serving

    def show(service: serving.Service) -> None:
        generated = service.login_file and f"paste the one line of {service.login_file}"
        answer(
            as_json,
            service,
            f"UI:       {service.ui}",
            f"Log in:   {generated or 'with the user:password that you set for the Prefect server'}",
            f"Inbox:    {service.inbox}",
            f"Answers:  {service.recommendations}",
            f"Cluster:  {service.scheduler}",
            f"Logs:     {service.home}",
            "Copy a dataset into the inbox. Ctrl-C stops, and keeps finished work.",
        )
        sys.stdout.flush()

    serving.serve(settings, show, host, port, home)


@command("Run it for a team", *options.REFRESH_SETTINGS)
def deploy(
    settings: Settings,
    work_pool: Annotated[str, typer.Option(metavar="NAME", help="A work pool of the server at PREFECT_API_URL.")],
    image: Annotated[str | None, typer.Option(help="An image with MetaRank, for a Docker or Kubernetes pool.")] = None,
    as_json: options.Json = False,
) -> None:
    """Have a Prefect work pool run the schedules and triggers of `serve`."""
    from metarank_deployments import definitions

    names = definitions.deploy(settings, work_pool, image)
    answer(as_json, {"work_pool": work_pool, "deployments": names}, *(f"Deployed {name}." for name in names))


@command("Run it for a team", "models", "scheduler")
def doctor(settings: Settings, as_json: options.Json = False) -> None:
    """Check the device, driver, weights, store and cluster, with a remedy for each problem. Exits 1 if there is one."""
    from metarank_deployments.doctor import examine

    checks = examine(settings)
    healthy = all(check.ok for check in checks)
    if as_json:
        print_json({"ok": healthy, "checks": checks})
    for check in () if as_json else checks:
        say(f"{'ok' if check.ok else 'PROBLEM':8}{check.name:9}{check.detail}", None if check.ok else "red")
        if check.remedy:
            say(f"{'':17}{check.remedy}")
    raise typer.Exit(0 if healthy else 1)
