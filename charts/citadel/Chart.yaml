apiVersion: v2
name: citadel
description: A service-mesh certificate authority that replaces the one inside istiod
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
