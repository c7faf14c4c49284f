"""`citadel root export`, `backup` and `restore`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from citadel.cli.options import YesOption, with_option_groups
from citadel.cli.state_options import IstioNamespaceOption, RootConfigMapOption, StateOptions, location_option
from citadel.durations import utc_now
from citadel.errors import CitadelError


@with_option_groups
def export(
    where: StateOptions,
    to: Annotated[Any, location_option("--to", "CITADEL_EXPORT_TO", "FILES", "Where to write. It must not exist yet.")],
    yes: YesOption = False,
) -> None:
    """Write the signer and its key in Istio's `cacerts` layout, for istiod or another cluster."""
    import asyncio

    from citadel.cli.terminal import confirm, say
    from citadel.pki.certificates import name_of
    from citadel.pki.material import istio_layout
    from citadel.store.base import load, update
    from citadel.store.locations import open_files
    from citadel.trust.holds import hold_for_export
    from citadel.trust.revocation import crls_in_force

    async def main() -> None:
        async with where.open() as (store, api):
            files = open_files(to, api)
            state = hold_for_export(await load(store), utc_now())
            if await files.read():
                raise CitadelError(f"{files} already holds CA files: remove them, or choose another place")
            say(f"The private key of {name_of(state.newest.config.authority.signer)} will be copied to {files}.")
            say("Another CA can then sign with it, so this epoch is held until `citadel root release`.")
            confirm("Go on?", yes)
            state = await update(store, lambda latest: hold_for_export(latest, utc_now()))
            config = state.newest.config
            key = state.keys[config.authority.key_id]
            await files.create(istio_layout(config.authority, config.bundle, key, crls_in_force(state)))
            say(f"Exported to {files}.", "green")

    asyncio.run(main())


@with_option_groups
def backup(
    where: StateOptions,
    to: Annotated[
        Path | None,
        typer.Option("--to", envvar="CITADEL_BACKUP_TO", help="A new file. The default is standard output."),
    ] = None,
) -> None:
    """Write the whole trust state, private keys included."""
    import asyncio

    from citadel.files import exists, write_file
    from citadel.trust.codec import encode

    if to is None and sys.stdout.isatty():
        raise CitadelError("a backup holds private keys, so it is not shown: pass --to FILE, or redirect the output")
    if to and exists(to):
        raise CitadelError(f"{to} exists, and may hold the only copy of a key: choose a new name")
    document = encode(asyncio.run(where.load()))
    if to:
        write_file(to, document)
    else:
        sys.stdout.buffer.write(document)


@with_option_groups
def restore(
    where: StateOptions,
    source: Annotated[
        Path | None, typer.Option("--from", envvar="CITADEL_RESTORE_FROM", help="The default is standard input.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", envvar="CITADEL_FORCE", help="Even if the mesh has been given other roots since.")
    ] = False,
    istio_namespace: IstioNamespaceOption = "istio-system",
    root_configmap: RootConfigMapOption = "istio-ca-root-cert",
    yes: YesOption = False,
) -> None:
    """Put a backup where there is no state."""
    import asyncio

    from citadel.cli.terminal import confirm, say
    from citadel.files import read_file
    from citadel.store.locations import RootNames, published_roots
    from citadel.trust.adoption import check_matches, restored_state
    from citadel.trust.codec import MAX_BYTES, REPLACING, DamagedState, decode
    from citadel.trust.planner import describe

    if source is None and sys.stdin.isatty():
        raise CitadelError("no backup was given: pass --from FILE, or send it to standard input")
    data = read_file(source, MAX_BYTES) if source else sys.stdin.buffer.read(MAX_BYTES)
    copy = decode(data, str(source or "the input"), "use another backup")

    async def main() -> None:
        async with where.open() as (store, api):
            try:
                present = (await store.read()).stored is not None
            except DamagedState:
                present = True
            if present:
                raise CitadelError(
                    f"there is a state at {store}, which is never overwritten. To replace it, {REPLACING}"
                )
            names = RootNames(istio_namespace, root_configmap)
            published = {} if force else await published_roots(where.location, api, names)
            state = restored_state(copy, published, utc_now())
            check_matches(state, published, "use a newer backup, or pass --force")
            say(f"State {state.id} will be restored: {describe(state.newest)}")
            say("What was issued since the backup is unknown, so its epochs are held until `citadel root release`.")
            confirm("Go on?", yes)
            await store.write(state, None)
            say(f"Restored to {store}.", "green")

    asyncio.run(main())
