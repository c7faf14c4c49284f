# For Istio's istiod chart, with Citadel installed as the release `citadel` in istio-system.
global:
  caAddress: citadel.istio-system.svc:15012
env:
  ENABLE_CA_SERVER: "false"
# istiod looks for istiod-tls only once. With these flags it exits and is restarted while the Secret is missing;
# without them it would run on, Ready, with no TLS port.
extraContainerArgs:
  - --tlsCertFile=/var/run/secrets/istiod/tls/tls.crt
  - --tlsKeyFile=/var/run/secrets/istiod/tls/tls.key
  - --caCertFile=/var/run/secrets/istiod/tls/ca.crt
