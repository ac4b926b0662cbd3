apiVersion: v2
name: kptrace
description: Explains why a Kubernetes Service's traffic fails on a node, and how to fix it
type: application
version: 0.1.0
appVersion: 0.1.0
