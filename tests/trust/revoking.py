"""Revokes in a `World` as the command does, and asks OpenSSL what a proxy with a set of CRLs would do."""

import subprocess
import tempfile
from pathlib import Path

from cryptography import x509

from citadel.pki.crl import crls_pem
from citadel.trust.revocation import entries
from citadel.trust.revocation.coverage import Coverage, crls_for_agents
from citadel.trust.state import RevokedLeaf
from tests.testbed.authorities import openssl, pem
from tests.trust.world import MINUTE

WAIT = 20 * MINUTE
"""The default margin and the default --max-staleness."""


def entry(state, holder, now):
    signers = (epoch.config.authority for epoch in state.rotation.epochs)
    named = holder.leaf.extensions.get_extension_for_class(x509.AuthorityKeyIdentifier).value.key_identifier
    signer = next(each for each in signers if _key_identifier(each.signer) == named)
    return RevokedLeaf(holder.leaf.serial_number, signer.key_id, now, holder.end)


def revoke(world, *holders, sole_issuer=False, sync=True):
    def change(state, now):
        state = entries.with_revoked(state, [entry(state, holder, now) for holder in holders], now, "Revoked")
        return entries.handing_out(state, Coverage(state, now).roots() if sole_issuer else (), now)

    world.change(change)
    if sync:
        world.sync()


def handed_out(world):
    return crls_for_agents(world.state, world.now)


def serve_for(world, span):
    """Lets time pass with the replicas running, unlike `World.wait`, after which they seem to have been frozen."""
    end = world.now + span
    while world.now < end:
        world.wait(min(4 * MINUTE, end - world.now))


def verdict(handout, verifier, peer, at):
    """Returns "ok", "revoked", or OpenSSL's other complaint, for a verifier that holds this set."""
    with tempfile.TemporaryDirectory() as folder:
        files = {"chain": pem(peer.leaf, *peer.chain), "roots": pem(*verifier.bundle), "crls": crls_pem(handout.crls)}
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        check = ["-crl_check" if handout.leaf_only else "-crl_check_all", "-CRLfile", "crls"] if handout.crls else []
        only = ["-trusted", "roots", "-untrusted", "chain", "-attime", int(at.timestamp())]
        try:
            openssl("verify", *only, *check, "chain", cwd=folder)
        except subprocess.CalledProcessError as error:
            return "revoked" if b"certificate revoked" in error.stderr else error.stderr.decode()
        return "ok"


def _key_identifier(certificate):
    return certificate.extensions.get_extension_for_class(x509.SubjectKeyIdentifier).value.digest
