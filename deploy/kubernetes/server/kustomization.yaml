apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml]
images:
  - name: weft-vllm
    newName: registry.example.com/weft-vllm # where you pushed it
    newTag: 0.1.0
