-- A ledger as schema version 1 stored it. Every later version must open it: never edit this file.
CREATE TABLE citadel_certificates (
    serial TEXT NOT NULL PRIMARY KEY, issued_at BIGINT NOT NULL, expires_at BIGINT NOT NULL,
    identity TEXT NOT NULL, namespace TEXT NOT NULL, caller TEXT NOT NULL, method TEXT NOT NULL,
    cluster TEXT NOT NULL, pod TEXT NOT NULL, node TEXT NOT NULL, peer TEXT NOT NULL,
    epoch BIGINT NOT NULL, issuer TEXT NOT NULL, signer TEXT NOT NULL, root TEXT NOT NULL);
CREATE INDEX citadel_by_identity ON citadel_certificates (identity, issued_at);
CREATE INDEX citadel_by_issue ON citadel_certificates (issued_at);
CREATE INDEX citadel_by_expiry ON citadel_certificates (expires_at);
CREATE TABLE citadel_schema (version INTEGER NOT NULL);
INSERT INTO citadel_schema VALUES (1);
INSERT INTO citadel_certificates VALUES (
    '5f3a9c', 1767225600000, 1767312000000, 'spiffe://cluster.local/ns/shop/sa/cart', 'shop',
    'spiffe://cluster.local/ns/istio-system/sa/ztunnel', 'token', 'Kubernetes', 'ztunnel-x7k2p', 'worker-7', '10.0.7.2',
    3, 'Mesh CA [1a2b3c]', '1a2b3c', '4d5e6f');
