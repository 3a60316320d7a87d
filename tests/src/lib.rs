//! Runs the real binaries against a real kube-apiserver and a simulated Azure.
