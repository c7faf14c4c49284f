# Values for Citadel's chart with which a whole rotation takes little more than a minute.
ca:
  defaultTTL: 20s
extraEnv:
  - {name: CITADEL_ROTATION_MARGIN, value: 10s}
# The scheduler counts requests against the one node, which may have only two cores.
resources:
  requests: {cpu: 100m}
