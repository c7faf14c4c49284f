# Defaults to change in a copy of each of Istio's charts, so that the guides' commands run here as they are printed.
# They name the test images, fit on a small node, and make pilot-agent renew often.
istiod:
  image: localhost/istiod:test
  autoscaleEnabled: false
  resources: &small
    requests: {cpu: 10m, memory: 64Mi}
  global:
    proxy: {image: localhost/pilot-agent:test, resources: *small}
  meshConfig:
    defaultConfig:
      proxyMetadata: {SECRET_TTL: 30s}
cni:
  image: localhost/install-cni:test
  cniBinDir: /usr/lib/cni
  resources: *small
ztunnel:
  image: localhost/ztunnel:test
  resources: *small
  # Each connection gets a tunnel of its own, and so a handshake with the certificates of that moment.
  env: {POOL_MAX_STREAMS_PER_CONNECTION: "1", POOL_UNUSED_RELEASE_TIMEOUT: 1ms}
