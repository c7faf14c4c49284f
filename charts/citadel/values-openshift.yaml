# OpenShift assigns each namespace its own user and group IDs, and refuses a pod that names others.
openshift: true
