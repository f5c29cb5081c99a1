apiVersion: v2
name: meitner
description: Serverless functions for many tenants
type: application
version: 0.1.0
appVersion: 0.1.0
# Pods drain with a preStop sleep, which needs 1.30.
kubeVersion: ">=1.30.0-0"
