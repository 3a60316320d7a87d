//! A cloud controller manager for Kubernetes on Azure.
