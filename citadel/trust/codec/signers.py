"""The stored form of targets, epochs, and the request for the next signer."""

from typing import Any, get_args

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from citadel.pki.authority import Authority
from citadel.trust.codec.values import (
    Inconsistent,
    as_certificates,
    as_text,
    as_time,
    if_set,
    maybe,
    pem_of,
    typed,
)
from citadel.trust.state import (
    Epoch,
    KeyRequest,
    Renewal,
    SigningConfig,
    Target,
    Urgency,
)


def encode_request(request: KeyRequest) -> dict[str, object]:
    csr, signed = request.csr.public_bytes(Encoding.PEM).decode(), request.signed
    return {"key": request.key, "csr": csr, "made": request.made, "signed": signed and encode_signer(signed, None)}


def decode_request(fields: Any) -> KeyRequest:
    csr = x509.load_pem_x509_csr(as_text(fields["csr"]).encode())
    signed = maybe(lambda signer: decode_signer(signer)[0], fields["signed"])
    request = KeyRequest(as_text(fields["key"]), csr, as_time(fields["made"]), signed)
    if not csr.is_signature_valid or (signed and (not signed.path or signed.key_id != request.key_id)):
        raise Inconsistent("its pending request is damaged")
    return request


def decode_renewal(fields: Any) -> Renewal:
    if fields["urgency"] not in get_args(Urgency):
        raise Inconsistent("its renewal is of an unknown kind")
    return Renewal(
        upstream=as_text(fields["upstream"]),
        urgency=fields["urgency"],
        claimed_until=maybe(as_time, fields["claimed_until"]),
        retry_at=maybe(as_time, fields["retry_at"]),
        order=typed(int, fields["order"]),
        undecided=as_text(fields["undecided"]),
        failures=typed(int, fields["failures"]),
        failed_at=maybe(as_time, fields["failed_at"]),
        problem=as_text(fields["problem"]),
    )


def encode_target(target: Target) -> dict[str, object]:
    signer = encode_signer(target.authority, target.cross)
    origin = if_set(corporate=target.corporate, upstream=target.upstream, renews_at=target.renews_at)
    return {**signer, "generated": target.generated, "signs_from": target.signs_from, **origin}


def decode_target(target: Any) -> Target:
    authority, cross = decode_signer(target)
    return Target(
        authority=authority,
        generated=typed(bool, target["generated"]),
        cross=cross,
        signs_from=maybe(as_time, target["signs_from"]),
        corporate=typed(bool, target.get("corporate", False)),
        upstream=as_text(target.get("upstream", "")),
        renews_at=maybe(as_time, target.get("renews_at")),
    )


def encode_epoch(epoch: Epoch) -> dict[str, object]:
    return {
        "number": epoch.number,
        "opened": epoch.opened,
        "horizon": epoch.horizon,
        "replaced": epoch.replaced,
        "held": epoch.held,
        "published": epoch.published,
        **encode_signer(epoch.config.authority, epoch.config.signed_cross),
        "guests": pem_of(epoch.config.guests),
        "extra_roots": pem_of(epoch.config.extra_roots),
    }


def decode_epoch(epoch: Any) -> Epoch:
    return Epoch(
        number=typed(int, epoch["number"]),
        config=SigningConfig(
            *decode_signer(epoch), as_certificates(epoch["guests"]), as_certificates(epoch["extra_roots"])
        ),
        opened=as_time(epoch["opened"]),
        horizon=as_time(epoch["horizon"]),
        replaced=maybe(as_time, epoch["replaced"]),
        held=typed(bool, epoch["held"]),
        published=typed(bool, epoch["published"]),
    )


def encode_signer(authority: Authority, cross: x509.Certificate | None) -> dict[str, object]:
    return {"path": pem_of(authority.path), "roots": pem_of(authority.roots), "cross": pem_of([cross] if cross else [])}


def decode_signer(fields: Any) -> tuple[Authority, x509.Certificate | None]:
    authority = Authority(as_certificates(fields["path"]), as_certificates(fields["roots"]))
    return authority, next(iter(as_certificates(fields["cross"])), None)
