apiVersion: v2
name: recore
description: A replicated cluster of recore's servers, which store embedding tables
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.25.0-0"
