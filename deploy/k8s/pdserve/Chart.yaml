apiVersion: v2
name: pdserve
description: An LLM serving cluster that runs prefill and decode on separate workers
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0" # for a preStop that sleeps, and the pod-index label
