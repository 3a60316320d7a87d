//! A client for Azure Resource Manager that stays inside its request limits.
