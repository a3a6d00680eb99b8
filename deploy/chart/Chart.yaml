apiVersion: v2
name: text-gen
description: Serves a large language model with text-gen
version: 0.1.0
# For the `sleep` action of a preStop hook.
kubeVersion: ">=1.30.0-0"
