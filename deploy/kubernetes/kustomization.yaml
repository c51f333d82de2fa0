# A fleet in a cluster. See docs/deploying.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [fleet.yaml, redis.yaml, workers.yaml, scaling.yaml, boxes.yaml]
images:
  # Push the image of deploy/Dockerfile to a registry that the cluster can reach, and name it here.
  - { name: rollstream, newName: rollstream, newTag: latest }
