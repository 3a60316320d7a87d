//! Reads and checks azure.json into plain typed data.
