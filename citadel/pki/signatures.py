"""The kinds of signature that every verifier accepts on a certificate or a CRL."""

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.x509.oid import SignatureAlgorithmOID

from citadel.pki.der import signature_algorithm

_PSS = (
    "304106092a864886f70d01010a3034a00f300d06096086480165030402{hash}0500"
    "a11c301a06092a864886f70d010108300d06096086480165030402{hash}0500a2030201{salt}"
)
# Whole algorithm identifiers, as Go and webpki match the parameters too. Each line has SHA-256, SHA-384 and SHA-512.
_ACCEPTED = {
    *(f"300a06082a8648ce3d0403{last}" for last in ("02", "03", "04")),  # ECDSA
    *(f"300d06092a864886f70d0101{last}0500" for last in ("0b", "0c", "0d")),  # RSA PKCS#1 v1.5
    *(f"300b06092a864886f70d0101{last}" for last in ("0b", "0c", "0d")),  # the same, without its NULL parameter
    *(_PSS.format(hash=last, salt=salt) for last, salt in (("01", "20"), ("02", "30"), ("03", "40"))),  # RSA-PSS
    "300506032b6570",  # Ed25519
}


def signature_fault(signed: x509.Certificate | x509.CertificateRevocationList) -> str | None:
    if signature_algorithm(signed).hex() in _ACCEPTED:
        return None
    try:
        digest = signed.signature_hash_algorithm
    except (UnsupportedAlgorithm, ValueError):
        digest = None
    if digest and digest.name not in ("sha256", "sha384", "sha512"):
        kind = digest.name.upper().replace("SHA", "SHA-").replace("-3-", "3-")
    elif signed.signature_algorithm_oid == SignatureAlgorithmOID.RSASSA_PSS:
        return (
            "is signed with RSA-PSS parameters that Go and Envoy refuse: have it signed with SHA-256, MGF1 with "
            "SHA-256 and a salt as long as the hash, or with PKCS#1 v1.5"
        )
    else:
        kind = f"algorithm {signed.signature_algorithm_oid.dotted_string}"
    return f"is signed with {kind}, which not every proxy accepts: have it signed with RSA or ECDSA and SHA-256"
