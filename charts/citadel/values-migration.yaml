# Beside an istiod whose CA is still on: Citadel adopts its root and signs, and istiod goes on publishing.
publish:
  enabled: false
