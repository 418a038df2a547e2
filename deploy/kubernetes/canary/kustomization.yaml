# One more replica behind the Service, on Weft. It leaves the others as they are.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../server, ../shared]
patches:
  - target: { kind: Deployment }
    patch: |
      - { op: replace, path: /metadata/name, value: llm-canary }
      - { op: add, path: /spec/replicas, value: 1 }
      - { op: replace, path: /spec/selector/matchLabels/track, value: canary }
      - { op: replace, path: /spec/template/metadata/labels/track, value: canary }
