apiVersion: v2
name: itemfold
description: A Kafka stream operator that folds Codex App Server events into one history per conversation
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.27.0-0"
