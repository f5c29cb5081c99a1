kind: DeploymentConfig
name: app
uid: one
---
kind: ArchiveUploadSpec
name: Code
include:
  - src/*
exclude:
  - "*.log"
---
apiVersion: fission.io/v1
kind: Environment
metadata:
  creationTimestamp: null
  name: python
  labels:
    release: 1.10
spec:
  version: 3
  runtime:
    image: python-env
---
kind: Package
metadata:
  name: code
spec:
  environment:
    name: python
  source:
    type: url
    url: archive://Code
status:
  buildstatus: pending
---
kind: Function
metadata:
  name: hello
spec:
  concurrency: 50
  secrets: null
  environment:
    name: python
  package:
    packageref:
      name: code
---
kind: TimeTrigger
metadata:
  name: tick
spec:
  cron: "@hourly"
  functionref:
    type: name
    name: hello
