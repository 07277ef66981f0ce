# Give it access to the bucket with Workload Identity.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: glm-jax
