# For Istio's ztunnel chart, with Citadel installed as the release `citadel` in istio-system.
caAddress: citadel.istio-system.svc:15012
