# For Istio's istiod chart while a live mesh moves over: new pods ask Citadel, and istiod's CA stays on for the rest.
global:
  caAddress: citadel.istio-system.svc:15012
