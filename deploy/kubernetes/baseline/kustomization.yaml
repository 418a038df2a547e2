# Every replica on the backend that vLLM chooses for the model: the baseline of a first canary, and the rollback.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../server, ../shared]
patches:
  - target: { kind: Deployment }
    patch: |
      - { op: replace, path: /spec/template/metadata/labels/attention, value: auto }
      - { op: test, path: /spec/template/spec/containers/0/args/1, value: --attention-backend=WEFT }
      - { op: remove, path: /spec/template/spec/containers/0/args/1 }
