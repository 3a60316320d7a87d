//! What both programs share: flags, logs, events, the Lease and the HTTPS port.
