apiVersion: v2
name: azure-ccm
description: A cloud controller manager for Kubernetes on Azure
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.26.0-0"
