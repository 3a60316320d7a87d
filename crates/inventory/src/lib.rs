//! The lists of scale sets and VMs, and the GET of one VM, that all readers share.
