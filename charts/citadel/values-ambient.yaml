# Ambient mode. Istio's charts put ztunnel in istio-system, or on some platforms in kube-system.
# Keep only the line that applies: either account may have the identity of any pod on its node.
auth:
  trustedNodeAccounts:
    - istio-system/ztunnel
    - kube-system/ztunnel
